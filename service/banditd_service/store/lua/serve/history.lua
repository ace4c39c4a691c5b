-- Tallies by time bucket, with uniform decisions apart. A bucket is named by its first round.
--include shared/cells
local bucket, bucket_end = tonumber(stored[6]), tonumber(stored[7])
local first_decision = stored[8] and tonumber(stored[8])
local opened, tallies, cell_names, additions = nil, {}, {}, {}

local function bucket_for_new_decision()
  if now >= bucket_end then
    first_decision = first_decision or now
    local width = math.floor((now - first_decision) * settings.bucket_share)
    bucket = head.rounds
    bucket_end = now + math.min(math.max(width, settings.narrowest), settings.widest)
    opened = string.format('%d %d %d %d', bucket, now, bucket_end, settings.stretch)
  end
  return bucket
end

local function bucket_of(round)
  if round >= bucket then return bucket end
  local found = redis.call('ZREVRANGEBYSCORE', key.buckets, round, 0, 'LIMIT', 0, 1)[1]
  return tonumber(string.match(found, '^%d+'))
end

-- What this call adds to one cell: {pulls, observations, sum, sum of squares}.
local function tally(of_bucket, arm, uniform)
  local cells = tallies[of_bucket]
  if not cells then
    cells = {}
    tallies[of_bucket] = cells
  end
  local cell = cells[2 * arm + uniform]
  if not cell then
    cell = {0, 0, 0, 0}
    cells[2 * arm + uniform] = cell
    cell_names[#cell_names + 1] = string.format('%d %d %d', of_bucket, arm, uniform)
    additions[#cell_names] = cell
  end
  return cell
end

local function save_history()
  add_to_cells(cell_names, additions)
  if opened then
    redis.call('ZADD', key.buckets, bucket, opened)
    redis.call('HSET', key.meta,
      'bucket', bucket, 'bucket_end', bucket_end, 'first_decision', first_decision)
  end
end

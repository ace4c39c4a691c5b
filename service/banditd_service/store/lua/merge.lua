-- One step of merging a bucket into the one before it. Replies 1 once nothing is left to do.
--
-- The later bucket leaves the list at once and its cells follow in steps. Readers place a cell
-- by its round, so every state in between is a true one, and any replica can finish the work.
--include shared/guard
--include shared/even_when_full
--include shared/cells
local arms, earlier, later, merged = tonumber(ARGV[2]), unpack(ARGV, 3, 5)
local ARMS_PER_STEP = 250

local merging = redis.call('HGET', key.meta, 'merging')
local resumed = merging
if not merging then
  local into = redis.call('ZSCORE', key.buckets, earlier)
  local from = redis.call('ZSCORE', key.buckets, later)
  if not (into and from) then return {1} end
  redis.call('ZREM', key.buckets, earlier, later)
  redis.call('ZADD', key.buckets, into, merged)
  merging = string.format('%d %d 1', into, from)
end

local into, from, first = string.match(merging, '(%d+) (%d+) (%d+)')
local last = math.min(first + ARMS_PER_STEP - 1, arms)
local sources, targets, additions = {}, {}, {}
for arm = tonumber(first), last do
  for uniform = 0, 1 do
    sources[#sources + 1] = string.format('%s %d %d', from, arm, uniform)
  end
end
for i, cell in ipairs(redis.call('HMGET', key.cells, unpack(sources))) do
  if cell then
    targets[#targets + 1] = into .. string.sub(sources[i], #from + 1)
    additions[#targets] = {string.match(cell, '(%S+) (%S+) (%S+) (%S+)')}
  end
end
if #targets > 0 then
  add_to_cells(targets, additions)
  redis.call('HDEL', key.cells, unpack(sources))
end

redis.call('HINCRBY', key.meta, 'merges', 1) -- tells a reader between pages to start again
if last < arms then
  redis.call('HSET', key.meta, 'merging', string.format('%s %s %d', into, from, last + 1))
  return {0}
end
redis.call('HDEL', key.meta, 'merging')
return {resumed and 0 or 1}

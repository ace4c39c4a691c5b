-- The exact record of what has happened: each arm's counts, their history, and the log. Audits and
-- verification read it. Nothing reaches Redis before `save`.
--
-- The history is split into buckets of time. A bucket is named by its first round, and has a cell
-- for each arm and kind (see protocol.KINDS), which holds {pulls, observations, sum, squares}.
local experiment = require('experiment')
local protocol = require('protocol')
local format, list = string.format, experiment.list_by_arm

local key, head, settings = experiment.key, experiment.head, experiment.settings
local default, ignore_missing = settings.default, settings.ignore_missing
local is_active, pulls, observations, sums = list(), list(), list(), list() -- of the loaded arms
local active = list() -- in order, once all are loaded
local changed, has_changed = {}, {} -- the arms whose counts this call has changed: a list, a set

local function note_change(arm)
  if not has_changed[arm] then changed[#changed + 1], has_changed[arm] = arm, true end
end

-- Takes in consecutive arms, but keeps what this call has already counted.
-- It fails on counts that cannot be, and on anything but numbers.
local function take_in(first, count, records)
  local numbers, arm = protocol.read_records(records, count), first
  for i = 1, 4 * count, 4 do
    if not pulls[arm] then
      local its_pulls, observed = numbers[i + 1], numbers[i + 2]
      if observed < 0 or its_pulls < observed then error() end
      is_active[arm] = numbers[i] == 1
      pulls[arm] = its_pulls
      observations[arm] = observed
      sums[arm] = numbers[i + 3] + 0
    end
    arm = arm + 1
  end
end

local function load(first, count, records)
  if not pcall(take_in, first, count, records) then protocol.damaged('counts') end
end

-- Whether the arm is active. Nil if there is no such arm, which means that a failover lost it.
local function load_arm(arm)
  if not pulls[arm] and arm <= settings.arms then
    local start = (arm - 1) * protocol.RECORD_BYTES
    load(arm, 1, redis.call('GETRANGE', key.counts, start, start + protocol.RECORD_BYTES - 1))
  end
  return is_active[arm]
end

-- Loads every arm and returns the active ones, in order.
local function load_active_arms()
  load(1, settings.arms, redis.call('GET', key.counts))
  local count = 0
  for arm = 1, settings.arms do
    if is_active[arm] then
      count = count + 1
      active[count] = arm
    end
  end
  return count > 0 and active or protocol.damaged('counts') -- the control is always active
end

-- In reward units. A pull is worth the default reward until its own arrives, or is left out.
local function mean(arm)
  local n = ignore_missing and observations[arm] or pulls[arm]
  if n == 0 then return default end
  return (sums[arm] + (n - observations[arm]) * default) / n
end

-- A run of events of one kind shares one entry, whose id is its last event's position.
local entries, entry, entry_opening, length = {}, nil, nil, 0

local function end_entry()
  if entry then entry.id = format(protocol.POSITION, head.rounds, head.events) end
end

-- To be called before `head` counts the event.
local function log(opening, token)
  if opening ~= entry_opening then
    end_entry()
    entry, entry_opening, length = {opening}, opening, 1
    entries[#entries + 1] = entry
  end
  length = length + 1
  entry[length] = token
end

local cell_names, additions, by_bucket = {}, {}, {}

-- This call's addition to one cell, for the caller to add to.
local function addition_to(bucket, arm, kind)
  local cells, place = by_bucket[bucket], kind * settings.arms + arm
  if not cells then
    cells = {}
    by_bucket[bucket] = cells
  end
  local addition = cells[place]
  if not addition then
    addition = {0, 0, 0, 0}
    cells[place] = addition
    cell_names[#cell_names + 1] = format(protocol.CELL_NAME, bucket, arm, kind)
    additions[#cell_names] = addition
  end
  return addition
end

local opening, new_bucket -- the same for all the pulls of one call
local addition_for = {} -- by a pull's arm and kind

-- Opens a bucket for the next round, unless the latest one has time and room left.
local function ensure_bucket()
  local round, now = head.rounds + 1, experiment.now
  local room = math.max(protocol.PERIOD_DECISIONS, round * protocol.SHARE_OF_AGE)
  if now < head.bucket_end and round - head.bucket < room then return end
  redis.call('ZCARD', key.buckets) -- fails now, not half-way through saving, if overwritten
  head.began = head.began or now
  local width = math.floor((now - head.began) * protocol.SHARE_OF_AGE)
  head.bucket = round
  head.bucket_end = now + math.min(math.max(width, protocol.NARROWEST), settings.widest)
  new_bucket = format(protocol.BUCKET, round, now, head.bucket_end, settings.stretch)
end

local function start_addition(arm, kind, place)
  if not opening then
    opening = format(protocol.DECISIONS_ENTRY, experiment.stamp, settings.odds)
    ensure_bucket()
  end
  note_change(arm)
  addition_for[place] = addition_to(head.bucket, arm, kind)
  return addition_for[place]
end

-- Counts and logs the next round as a pull of a loaded arm.
local function pull(arm, kind, token)
  local place = kind * settings.arms + arm
  local addition = addition_for[place] or start_addition(arm, kind, place)
  addition[1] = addition[1] + 1
  pulls[arm] = pulls[arm] + 1
  log(opening, token)
  head.rounds = head.rounds + 1
end

-- Adds to a cell that one of its decisions is now worth `value`, and no longer any earlier one.
local function revalue(bucket, arm, kind, value, earlier)
  local add, was = addition_to(bucket, arm, kind), earlier or 0
  add[2], add[3] = add[2] + (earlier and 0 or 1), add[3] + (value - was)
  add[4] = add[4] + (value * value - was * was)
end

local rewards_opening

-- Logs a report for a pull of a loaded arm. With a `value` it is of the reward, and is counted.
local function report(token, bucket, arm, kind, value, earlier)
  if value then
    observations[arm] = observations[arm] + (earlier and 0 or 1)
    sums[arm] = sums[arm] + (value - (earlier or 0))
    note_change(arm)
    revalue(bucket, arm, kind, value, earlier)
  end
  rewards_opening = rewards_opening or format(protocol.REWARDS_ENTRY, experiment.now)
  log(rewards_opening, token)
  head.events = head.events + 1
end

local function add_pulls(bucket, arm, kind, count)
  local addition = addition_to(bucket, arm, kind)
  addition[1] = addition[1] + count
end

-- Takes back and logs a pull of a loaded arm.
local function cancel(bucket, arm, kind, token)
  pulls[arm] = pulls[arm] - 1
  note_change(arm)
  add_pulls(bucket, arm, kind, -1)
  add_pulls(bucket, arm, kind + protocol.KINDS * protocol.TAKEN_BACK, 1)
  log(format(protocol.CANCELS_ENTRY, experiment.now), token)
  head.events, head.cancelled = head.events + 1, head.cancelled + 1
  experiment.set('meta', 'cancelled', head.cancelled)
end

-- Says whether there was anything to save.
local function save()
  if #entries == 0 then return false end
  local old, cells = cell_names[1] and redis.call('HMGET', key.cells, unpack(cell_names)), {}
  for i = 1, #cell_names do -- the last read that may find damage
    cells[2 * i - 1], cells[2 * i] = cell_names[i], protocol.add_to_cell(old[i], additions[i])
  end
  end_entry()
  for _, each in ipairs(entries) do
    redis.call('XADD', key.log, each.id, 'e', table.concat(each, ' '))
  end
  experiment.save_head()
  for _, arm in ipairs(changed) do
    local flag = is_active[arm] and 1 or 0
    redis.call('SETRANGE', key.counts, (arm - 1) * protocol.RECORD_BYTES,
      format(protocol.RECORD, flag, pulls[arm], observations[arm], sums[arm]))
  end
  if old then redis.call('HSET', key.cells, unpack(cells)) end
  if new_bucket then
    redis.call('ZADD', key.buckets, head.bucket, new_bucket)
    redis.call('HSET', key.meta,
      'bucket', head.bucket, 'bucket_end', head.bucket_end, 'first_decision', head.began)
  end
  return true
end

return {
  pulls = pulls, observations = observations, sums = sums, mean = mean,
  active = active, load_arm = load_arm, load_active_arms = load_active_arms,
  pull = pull, report = report, cancel = cancel, save = save,
  revalue = revalue, add_pulls = add_pulls,
}

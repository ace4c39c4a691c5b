-- The registry: the experiments, those that tracks and links reach, and whose turn at upkeep it is.
-- Times are in milliseconds.
--
-- KEYS   five sorted sets of experiments:
--          names    all, by name
--          due      all, by when time alone gives them work, or their lease ends
--          awake    those that are being called, by their next turn
--          called   by the time until which they may have been called, or when they last changed
--          index    ENTRY\nNAME for each of their entries, which registry.py describes; and to find
--                   them by, \tNAME\nENTRY for each but UNCONCLUDED
--        and `told`, which outbox.lua describes
-- ARGV   the name of one of the functions below; that function's arguments
-- reply  what the function returns, or 'incomplete' if it needs a registry that was lost
local experiment = require('experiment')

local MARK = '!' -- a complete registry has it in `names`, `due` and `index`
local UNCONCLUDED = '\n'
local LEASE = 4000
local HORIZON = 120000 -- no wake reaches this far, unless the clock has gone back since
local names, due, awake, called, index, told = unpack(KEYS)
local now = experiment.server_time()
local registry = {}

local function is_complete()
  return redis.call('ZSCORE', names, MARK) and redis.call('ZSCORE', due, MARK)
    and redis.call('ZSCORE', index, MARK)
end

-- What follows a line in each member of the index that starts with it; at most so many, or -1.
local function after_line(line, count)
  local found =
    redis.call('ZRANGEBYLEX', index, '[' .. line .. '\n', '(' .. line .. '\v', 'LIMIT', 0, count)
  for i, member in ipairs(found) do found[i] = string.sub(member, #line + 2) end
  return found
end

local function add_entries(name, entries)
  for _, entry in ipairs(entries) do
    redis.call('ZADD', index, 0, entry .. '\n' .. name)
    if entry ~= UNCONCLUDED then redis.call('ZADD', index, 0, '\t' .. name .. '\n' .. entry) end
  end
end

local function set_entries(name, entries)
  local is_kept = {}
  for _, entry in ipairs(entries) do is_kept[entry] = true end
  for _, entry in ipairs({UNCONCLUDED, unpack(after_line('\t' .. name, -1))}) do
    if not is_kept[entry] then
      redis.call('ZREM', index, entry .. '\n' .. name, '\t' .. name .. '\n' .. entry)
    end
  end
  add_entries(name, entries)
end

-- For each event, at most so many METRIC\nNAME.
function registry.listeners(count, ...)
  if not is_complete() then return 'incomplete' end
  local found = {}
  for i, event in ipairs({...}) do found[i] = after_line(event, count) end
  return found
end

-- At most so many of the names that follow one, or ''.
function registry.list(after, count)
  if not is_complete() then return 'incomplete' end
  local from = '(' .. (after == '' and MARK or after)
  return redis.call('ZRANGEBYLEX', names, from, '+', 'LIMIT', 0, count)
end

-- So many of those that were last called or changed.
function registry.latest(count)
  return redis.call('ZREVRANGEBYSCORE', called, '+inf', '-inf', 'LIMIT', 0, count)
end

-- Registers a name and any entries, with no upkeep before a delay. That ends any lease on it.
function registry.add(name, delay, ...)
  experiment.write_even_when_full()
  redis.call('ZADD', names, 0, name)
  redis.call('ZADD', due, now + delay, name)
  redis.call('ZADD', called, 'GT', now, name)
  redis.call('ZREM', awake, name)
  add_entries(name, {...})
  return {}
end

function registry.mark_complete()
  experiment.write_even_when_full()
  redis.call('ZADD', names, 0, MARK)
  redis.call('ZADD', due, '+inf', MARK)
  redis.call('ZADD', index, 0, MARK)
  return {}
end

-- Takes a name, a delay and a span, for each experiment that was just called. It has a turn after
-- the delay, and stays awake until it has had one that began after the span.
function registry.wake(...)
  experiment.write_even_when_full()
  local given = {...}
  for i = 1, #given, 3 do
    local name, delay, span = unpack(given, i, i + 2)
    redis.call('ZADD', names, 0, name)
    redis.call('ZADD', awake, 'NX', now + delay, name)
    redis.call('ZADD', called, 'GT', now + span, name)
  end
  return {}
end

function registry.wake_all()
  experiment.write_even_when_full()
  for _, set in ipairs({due, awake, called}) do
    for _, name in ipairs(redis.call('ZRANGEBYSCORE', set, now, '(+inf')) do
      redis.call('ZADD', set, now, name)
    end
  end
  return {}
end

-- Leases experiments whose turn has come. It takes so many from each end of each queue: the oldest
-- so that none starves, and the newest so that thousands which fell due together hold up no other.
-- One that is due at +inf is never taken. Returns the time, 1 if there is a webhook, and the names.
function registry.claim(count)
  if not is_complete() then return 'incomplete' end
  experiment.write_even_when_full()
  if redis.call('ZRANGEBYSCORE', called, now + HORIZON, '+inf', 'LIMIT', 0, 1)[1] then
    registry.wake_all()
  end
  local claimed = {}
  local function lease(...)
    for _, name in ipairs(redis.call(...)) do
      redis.call('ZREM', awake, name)
      if redis.call('ZSCORE', due, name) ~= 'inf' then
        redis.call('ZADD', due, now + LEASE, name)
        claimed[#claimed + 1] = name
      end
    end
  end
  for _, queue in ipairs({awake, due}) do
    lease('ZRANGEBYSCORE', queue, '-inf', now, 'LIMIT', 0, count)
    lease('ZREVRANGEBYSCORE', queue, now, '-inf', 'LIMIT', 0, count)
  end
  local webhook_until = tonumber(redis.pcall('HMGET', told, '!until')[1]) or 0
  return {now, webhook_until > now and 1 or 0, claimed}
end

-- Sets when an experiment is due and, given a pace, its next turn if it stays awake and all its
-- entries. With no delay, forgets it. Does nothing if the lease has passed on, or was ended by a
-- change or a creation.
function registry.release(name, leased_at, delay, pace, ...)
  if tonumber(redis.call('ZSCORE', due, name)) ~= leased_at + LEASE then return {} end
  experiment.write_even_when_full()
  if pace or not delay then set_entries(name, {...}) end
  if not delay then
    for _, set in ipairs({names, due, awake, called}) do redis.call('ZREM', set, name) end
    redis.pcall('HDEL', told, name)
    return {}
  end
  redis.call('ZADD', due, now + delay, name)
  if pace and (tonumber(redis.call('ZSCORE', called, name)) or 0) > tonumber(leased_at) then
    redis.call('ZADD', awake, now + math.min(delay, pace), name)
  end
  return {}
end

return registry[ARGV[1]](unpack(ARGV, 2))

-- The registry: experiments by name, and by when their upkeep is due. Times are in milliseconds.
--
-- KEYS   those two sorted sets
-- ARGV   the name of one of the functions below; that function's arguments
-- reply  what the function returns, or 'incomplete' if it needs a registry that was lost
local experiment = require('experiment')

local MARK = '!' -- a complete registry has it in both sets
local HORIZON = 120000 -- no upkeep is put off this long, unless the clock has gone back since
local names, due, now = KEYS[1], KEYS[2], experiment.server_time()
local registry = {}

local function is_complete()
  return redis.call('ZSCORE', names, MARK) and redis.call('ZSCORE', due, MARK)
end

-- At most so many of the names that follow one, or ''.
function registry.list(after, count)
  if not is_complete() then return 'incomplete' end
  local from = '(' .. (after == '' and MARK or after)
  return redis.call('ZRANGEBYLEX', names, from, '+', 'LIMIT', 0, count)
end

-- Registers the names, with their upkeep due after a delay. That ends any lease on them.
function registry.add(delay, ...)
  experiment.write_even_when_full()
  for _, name in ipairs({...}) do
    redis.call('ZADD', names, 0, name)
    redis.call('ZADD', due, name == MARK and '+inf' or now + delay, name)
  end
  return {}
end

-- Leases at most so many experiments whose upkeep is due. Returns the lease's end and their names.
function registry.claim(length, count)
  if not is_complete() then return 'incomplete' end
  experiment.write_even_when_full()
  local claimed = redis.call('ZRANGEBYSCORE', due, '-inf', now, 'LIMIT', 0, count)
  if #claimed == 0 then
    claimed = redis.call('ZRANGEBYSCORE', due, now + HORIZON, '(+inf', 'LIMIT', 0, count)
  end
  for _, name in ipairs(claimed) do
    redis.call('ZADD', due, now + length, name)
  end
  return {now + length, claimed}
end

-- Sets an experiment's next upkeep or, with no delay, forgets it. Does nothing if the lease has
-- passed to another replica, or was ended because the experiment was changed or created anew.
function registry.release(name, lease_end, delay)
  if tonumber(redis.call('ZSCORE', due, name)) ~= tonumber(lease_end) then return {} end
  experiment.write_even_when_full()
  if delay then
    redis.call('ZADD', due, now + delay, name)
  else
    redis.call('ZREM', names, name)
    redis.call('ZREM', due, name)
  end
  return {}
end

return registry[ARGV[1]](unpack(ARGV, 2))

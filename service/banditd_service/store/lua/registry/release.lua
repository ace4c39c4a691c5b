-- Sets an experiment's next upkeep or, with no delay given, forgets it. Does nothing if the lease
-- has passed to another replica, or was ended because the experiment was changed or created anew.
--include shared/registry
--include shared/clock
--include shared/even_when_full
local name, lease_end, delay = ARGV[1], tonumber(ARGV[2]), ARGV[3]
if tonumber(redis.call('ZSCORE', registry.due, name) or 0) ~= lease_end then return {} end
if delay then
  redis.call('ZADD', registry.due, now + delay, name)
else
  redis.call('ZREM', registry.names, name)
  redis.call('ZREM', registry.due, name)
end
return {}

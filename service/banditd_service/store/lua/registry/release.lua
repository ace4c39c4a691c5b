-- Sets the next upkeep, unless the lease was cut short by a change or passed to another replica.
--include shared/registry
--include shared/clock
--include shared/even_when_full
local name, lease_end, delay = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
if tonumber(redis.call('ZSCORE', registry.due, name) or 0) == lease_end then
  redis.call('ZADD', registry.due, now + delay, name)
end
return {}

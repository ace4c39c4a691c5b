-- Leases experiments whose upkeep is due. Replies the lease's end, then their names.
--include shared/registry
--include shared/clock
--include shared/even_when_full
local lease_end, count = now + ARGV[1], ARGV[2]
if not registry.is_complete() then return 'incomplete' end
local names = redis.call('ZRANGEBYSCORE', registry.due, '-inf', now, 'LIMIT', 0, count)
for _, name in ipairs(names) do
  redis.call('ZADD', registry.due, lease_end, name)
end
return {lease_end, names}

-- Registers experiments, with their upkeep due after a delay. That ends any lease on them.
--include shared/registry
--include shared/clock
--include shared/even_when_full
local delay = tonumber(ARGV[1])
for i = 2, #ARGV do
  local name = ARGV[i]
  redis.call('ZADD', registry.names, 0, name)
  redis.call('ZADD', registry.due, name == registry.mark and '+inf' or now + delay, name)
end
return {}

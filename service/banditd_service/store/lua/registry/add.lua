-- Registers experiments, with their upkeep due after a delay at the latest.
--include registry/keys
--include shared/clock
--include shared/even_when_full
local delay = tonumber(ARGV[1])
for i = 2, #ARGV do
  redis.call('ZADD', registry.names, 0, ARGV[i])
  redis.call('ZADD', registry.due, 'LT', ARGV[i] == registry.mark and '+inf' or now + delay, ARGV[i])
end
return {}

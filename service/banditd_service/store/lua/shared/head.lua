-- Where the log ends: after `rounds` decisions and `events` other events, at time `clock`.
--include shared/clock
local head
do
  local fields = redis.call('HMGET', key.meta, 'rounds', 'events', 'clock')
  head = {rounds = tonumber(fields[1]), events = tonumber(fields[2]), clock = tonumber(fields[3])}
  now = math.max(now, head.clock) -- a failover may bring a slower clock
end

-- Lua's own conversion keeps only 14 digits, so every number is written through a format.
function head.position()
  return string.format('%d-%d', head.rounds, head.events)
end

function head.save(...)
  redis.call('HSET', key.meta, 'rounds', head.rounds, 'events', head.events, 'clock', now, ...)
end

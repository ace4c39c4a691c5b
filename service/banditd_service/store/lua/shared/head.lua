-- Where the log ends: after `rounds` decisions and `events` other events, at time `clock`.
--include shared/clock
local head = {rounds = tonumber(stored[3]), events = tonumber(stored[4])}
head.clock = tonumber(stored[5])
now = math.max(now, head.clock) -- a failover may bring a slower clock

-- Lua's own conversion keeps only 14 digits, so every number is written through a format.
function head.position()
  return string.format('%d-%d', head.rounds, head.events)
end

function head.save(...)
  redis.call('HSET', key.meta, 'rounds', head.rounds, 'events', head.events, 'clock', now, ...)
end

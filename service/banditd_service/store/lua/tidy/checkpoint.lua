-- Stores the counts as of the last event, if there were events since the last checkpoint.
local function take_checkpoint(spacing)
  local last = redis.call('HMGET', key.meta, 'checkpoint_at', 'checkpoint_time')
  local position = head.position()
  if last[1] == position or now < last[2] + spacing then return end
  redis.call('RPUSH', key.checkpoints,
    string.format('%d %s ', head.clock, position) .. redis.call('GET', key.counts))
  redis.call('HSET', key.meta, 'checkpoint_at', position, 'checkpoint_time', now)
end

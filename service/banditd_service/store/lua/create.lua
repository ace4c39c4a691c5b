-- Creates an experiment unless any of its keys exists.
--include shared/keys
--include shared/clock
--include shared/counts
local etag, secret, settings, arms, origin, change = unpack(ARGV, 1, 6)
local active = ARGV[7] -- a 1 or a 0 for each arm

if redis.call('EXISTS', unpack(KEYS)) > 0 then return {} end

local start = string.format('%d 0-0', now)
redis.call('HSET', key.meta, 'format', FORMAT, 'etag', etag, 'secret', secret, 'created', now,
  'settings', settings, 'arms', arms, 'origin', origin, 'rounds', 0, 'events', 1, 'clock', now,
  'late', 0, 'bucket', 0, 'bucket_end', 0, 'merges', 0,
  'log_start', start, 'checkpoint_at', '0-0', 'checkpoint_time', now, 'rewarded_from', 0)
local records = {}
for arm = 1, #active do
  records[arm] = string.format(RECORD, string.sub(active, arm, arm), 0, 0, 0)
end
local counts = table.concat(records)
redis.call('SET', key.counts, counts)
redis.call('RPUSH', key.checkpoints, start .. ' ' .. counts)
redis.call('XADD', key.log, '0-1', 'e', string.format('c %d %s', now, change))

-- Placeholders, which keep these keys from ever being empty.
redis.call('ZADD', key.buckets, 0, '0 0 0 0')
redis.call('HSET', key.cells, '0 0 0', '0 0 0 0')
for _, hash in ipairs({key.rewarded, key.units, key.requests}) do
  redis.call('HSET', hash, '-', '-')
end
return {}

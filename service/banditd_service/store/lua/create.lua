-- Creates an experiment, unless one of that name exists.
--
-- KEYS   the new experiment's
-- ARGV   its etag, secret, settings, arms and origin; the change for the log; a 1 or a 0 for each
--        arm, for whether it is active; its half-life, or 0; the entry for its history
-- reply  the origin, etag, time of creation, settings and arms of the experiment that now exists
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local etag, secret, settings, arms, origin, change, active, half_life, for_history = unpack(ARGV)
local key = experiment.key

local function create(now)
  local start = format(protocol.MARK, now, 0, 0)
  redis.call('HSET', key.meta, 'format', protocol.NEWEST_FORMAT, 'etag', etag, 'secret', secret,
    'created', now, 'settings', settings, 'arms', arms, 'origin', origin, 'rounds', 0,
    'events', 1, 'clock', now, 'late', 0, 'bucket', 0, 'bucket_end', 0, 'merges', 0,
    'log_start', start, 'checkpoint_at', '0-0', 'checkpoint_time', now, 'rewarded_from', 0,
    'recorded', 1, format(protocol.HISTORY_FIELD, 1),
    format(protocol.HISTORY_ENTRY, now, for_history))
  local records = {}
  for arm = 1, #active do
    records[arm] = format(protocol.RECORD, string.sub(active, arm, arm), 0, 0, 0)
  end
  local counts = table.concat(records)
  redis.call('SET', key.counts, counts)
  redis.call('RPUSH', key.checkpoints, start .. ' ' .. counts)
  redis.call('XADD', key.log, format(protocol.POSITION, 0, 1),
    'e', format(protocol.CHANGE_ENTRY, now, change))

  -- Placeholders, which keep these keys from ever being empty.
  redis.call('ZADD', key.buckets, 0, format(protocol.BUCKET, 0, 0, 0, 0))
  redis.call('HSET', key.cells, format(protocol.CELL_NAME, 0, 0, 0),
    format(protocol.CELL, 0, 0, 0, 0))
  experiment.start_hashes(key.rewarded, key.units, key.requests,
    unpack(KEYS, experiment.COMMON_KEYS + 1))
  if half_life ~= '0' then
    redis.call('HSET', key.model, 'paces', format('[%d,%s,0]', now, half_life)) -- see memory.lua
  end
end

local refusal = experiment.open('', experiment.COMMON_KEYS)
if refusal == 'missing' then
  create(experiment.server_time())
elseif refusal then
  return refusal
end
return redis.call('HMGET', key.meta, 'origin', 'etag', 'created', 'settings', 'arms')

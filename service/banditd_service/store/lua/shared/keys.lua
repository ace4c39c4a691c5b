-- An experiment's keys, in the order of keys.py. docs/architecture.md gives their formats.
local FORMAT = 1
local key = {
  meta = KEYS[1], counts = KEYS[2], log = KEYS[3], buckets = KEYS[4], cells = KEYS[5],
  rewarded = KEYS[6], units = KEYS[7], requests = KEYS[8], checkpoints = KEYS[9],
}

-- One read serves this file, guard.lua, head.lua and serve/history.lua. If the key was
-- overwritten, it has no fields, so that the experiment is damaged and can still be deleted.
local stored = redis.pcall('HMGET', key.meta,
  'format', 'etag', 'rounds', 'events', 'clock', 'bucket', 'bucket_end', 'first_decision')
if stored[1] and tonumber(stored[1]) > FORMAT then return 'newer' end

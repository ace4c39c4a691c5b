-- Replaces the definition, if it is still the one that the change was made from, and logs it.
--include shared/guard
--include shared/head
--include shared/counts
--include shared/even_when_full
local etag, settings, arms, change = unpack(ARGV, 2, 5)
local arm, active = ARGV[6], ARGV[7] -- only when an arm is added or retired

head.events = head.events + 1
redis.call('XADD', key.log, head.position(), 'e', string.format('c %d %s', now, change))
head.save('etag', etag, 'settings', settings, 'arms', arms)
if arm then
  local start = (arm - 1) * RECORD_BYTES
  local is_new = start == redis.call('STRLEN', key.counts)
  redis.call('SETRANGE', key.counts, start, is_new and string.format(RECORD, 1, 0, 0, 0) or active)
  redis.call('HSET', key.meta, 'bucket_end', 0) -- no bucket spans two sets of arms
end
return {}

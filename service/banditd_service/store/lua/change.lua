-- Replaces the definition, if it is still the one that the change was made from, and logs it.
--include shared/guard
--include shared/head
local etag, settings, arms, change = unpack(ARGV, 2, 5)
local arm, active = ARGV[6], ARGV[7] -- only when an arm is added or retired

head.events = head.events + 1
redis.call('XADD', key.log, head.position(), 'e', string.format('c %d %s', now, change))
head.save('etag', etag, 'settings', settings, 'arms', arms)
if arm then
  local counts = redis.call('HGET', key.counts, arm) or '0 0 0 0'
  redis.call('HSET', key.counts, arm, active .. string.sub(counts, 2))
  redis.call('HSET', key.meta, 'bucket_end', 0) -- no bucket spans two sets of arms
end
return {}

-- The time, where the log ends, and every bucket.
--include shared/guard
--include shared/head
return {now, head.position(), redis.call('ZRANGE', key.buckets, 1, -1)}

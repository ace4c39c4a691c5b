-- The time, and every bucket.
--include shared/guard
--include shared/head
return {now, redis.call('ZRANGE', key.buckets, 1, -1)}

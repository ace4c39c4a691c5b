-- Reads the named fields of an experiment's definition.
--include shared/guard
return redis.call('HMGET', key.meta, unpack(ARGV, 2))

-- Forgets an experiment.
--include shared/registry
redis.call('ZREM', registry.names, ARGV[1])
redis.call('ZREM', registry.due, ARGV[1])
return {}

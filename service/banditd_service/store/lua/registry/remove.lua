-- Forgets an experiment.
--include registry/keys
redis.call('ZREM', registry.names, ARGV[1])
redis.call('ZREM', registry.due, ARGV[1])
return {}

-- One page of log entries, and when and where the retained log starts.
--include shared/guard
local first, last, count = unpack(ARGV, 2, 4)
return {
  redis.call('HGET', key.meta, 'log_start'),
  redis.call('XRANGE', key.log, first, last, 'COUNT', count),
}

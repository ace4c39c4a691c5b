-- What an export needs at one instant: where the log ends, the totals there, and its checkpoint.
--include shared/guard
--include shared/head
--include shared/all_counts
return {
  string.format('%d %s %s', now, head.position(), all_counts()),
  redis.call('LINDEX', key.checkpoints, 0),
}

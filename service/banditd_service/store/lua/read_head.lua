-- What an export needs at one instant: where the log ends, the totals there, and its checkpoint.
--include shared/guard
--include shared/head
return {
  now,
  string.format('%d %s ', head.clock, head.position()) .. redis.call('GET', key.counts),
  redis.call('LINDEX', key.checkpoints, 0),
}

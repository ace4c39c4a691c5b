-- One bounded step of retention. Replies whether there is more to do, and the number of buckets.
--include shared/guard
--include shared/head
--include shared/even_when_full
--include tidy/checkpoint
--include tidy/trim
--include tidy/sweep
local keep_for, spacing = tonumber(ARGV[2]), tonumber(ARGV[3])
local unit_ttl, request_ttl = tonumber(ARGV[4]), tonumber(ARGV[5])

take_checkpoint(spacing)
local more = trim(keep_for)
more = sweep('units', unit_ttl) or more
more = sweep('requests', request_ttl) or more
return {more and 1 or 0, redis.call('ZCARD', key.buckets) - 1}

-- One page of cells and, with the first page, all else that an audit needs.
--include shared/guard
--include shared/head
--include shared/all_counts
local cursor, count = ARGV[2], ARGV[3]

local page = redis.call('HSCAN', key.cells, cursor, 'COUNT', count)
local fields = redis.call('HMGET', key.meta, 'merges', 'late')
local reply = {page[1], table.concat(page[2], ' '), fields[1]}
if cursor == '0' then
  reply[4] = {now, fields[2], all_counts(), redis.call('ZRANGE', key.buckets, 1, -1)}
end
return reply

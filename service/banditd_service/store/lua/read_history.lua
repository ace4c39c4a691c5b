-- One page of cells and, with the first page, all else that an audit needs.
--include shared/guard
--include shared/head
local cursor, count = ARGV[2], ARGV[3]

local page = redis.call('HSCAN', key.cells, cursor, 'COUNT', count)
local fields = redis.call('HMGET', key.meta, 'merges', 'late')
local reply = {page[1], table.concat(page[2], ' '), fields[1]}
if cursor == '0' then
  local buckets = redis.call('ZRANGE', key.buckets, 1, -1)
  reply[4] = {now, fields[2], redis.call('GET', key.counts), buckets}
end
return reply

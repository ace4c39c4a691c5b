-- One step of merging a bucket into the one before it.
--
-- KEYS   the experiment's
-- ARGV   its etag; its numbers of arms and of metrics; the earlier bucket, the later one, and the
--        two as one
-- reply  1 once nothing is left to do, else 0
--
-- The later bucket leaves the list at once and its cells follow in steps. Readers place a cell
-- by its round, so every state in between is a true one, and any replica can finish the work.
local protocol = require('protocol')
local experiment = require('experiment')
local format = string.format

local CELLS_PER_STEP = 500
local arms, metrics = tonumber(ARGV[2]), tonumber(ARGV[3])
local earlier, later, merged = unpack(ARGV, 4, 6)

local refusal = experiment.open(ARGV[1])
if refusal then return refusal end
local key = experiment.key
local unfinished, merges, folded_before =
  unpack(redis.call('HMGET', key.meta, 'merging', 'merges', 'folded_before'))
merges = protocol.read_number('meta', merges)

local into, from, first
if unfinished then
  into, from, first = protocol.read('meta', protocol.READ_MERGE, unfinished)
else
  into = tonumber(redis.call('ZSCORE', key.buckets, earlier))
  from, first = tonumber(redis.call('ZSCORE', key.buckets, later)), 1
  if not (into and from) or from == tonumber(folded_before) then return {1} end
end

-- Every kind of cell that the experiment may have.
local function kinds_in_use()
  local groups, kinds, fields = {0, protocol.UNMATCHED}, {}, {}
  for group = protocol.FIRST_GROUP, protocol.LAST_GROUP do
    fields[#fields + 1] = format(protocol.GROUP_FIELD, group)
  end
  for i, lease in ipairs(redis.call('HMGET', key.meta, unpack(fields))) do
    if lease then groups[#groups + 1] = protocol.FIRST_GROUP + i - 1 end
  end
  local measures = {protocol.LATE_PART, protocol.TAKEN_BACK}
  for measure = 0, metrics do measures[#measures + 1] = measure end
  for _, measure in ipairs(measures) do
    for _, group in ipairs(groups) do
      for uniform = 0, 1 do kinds[#kinds + 1] = uniform + 2 * group + protocol.KINDS * measure end
    end
  end
  return kinds
end

local kinds = kinds_in_use()
local last = math.min(first + math.ceil(CELLS_PER_STEP / #kinds) - 1, arms)
local sources, targets, cells = {}, {}, {}
for arm = first, last do
  for _, kind in ipairs(kinds) do
    sources[#sources + 1] = format(protocol.CELL_NAME, from, arm, kind)
    targets[#sources] = format(protocol.CELL_NAME, into, arm, kind)
  end
end
local old = redis.call('HMGET', key.cells, unpack(targets))
for i, cell in ipairs(redis.call('HMGET', key.cells, unpack(sources))) do
  if cell then
    local sum = protocol.add_to_cell(old[i], {protocol.read('cells', protocol.READ_CELL, cell)})
    cells[#cells + 1], cells[#cells + 2] = targets[i], sum
  end
end

experiment.write_even_when_full()
if not unfinished then
  redis.call('ZREM', key.buckets, earlier, later)
  redis.call('ZADD', key.buckets, into, merged)
end
if #cells > 0 then
  redis.call('HSET', key.cells, unpack(cells))
  redis.call('HDEL', key.cells, unpack(sources))
end
-- The count tells a reader between pages to start again.
redis.call('HSET', key.meta, 'format', protocol.NEWEST_FORMAT, 'merges', merges + 1)
if last < arms then
  redis.call('HSET', key.meta, 'merging', format(protocol.MERGE, into, from, last + 1))
  return {0}
end
redis.call('HDEL', key.meta, 'merging')
return {unfinished and 0 or 1}

-- Reads part of an experiment at one instant.
--
-- KEYS   the experiment's
-- ARGV   its etag, or ''; the name of one of the functions below; that function's arguments
-- reply  what the function returns
local experiment = require('experiment')

local refusal = experiment.open(ARGV[1])
if refusal then return refusal end
local key, now, head = experiment.key, experiment.now, experiment.head
local read = {}

-- The values of these fields.
function read.meta(...)
  return redis.call('HMGET', key.meta, ...)
end

-- The same of another hash.
function read.fields(part, ...)
  return redis.call('HMGET', key[part], ...)
end

-- The round of each unit's decision, or 0.
function read.units(unit_ttl, ...)
  local units, rounds = require('units'), {...}
  experiment.settings = {unit_ttl = tonumber(unit_ttl)}
  experiment.prefetch('units', rounds)
  for i, unit in ipairs(rounds) do
    local decision = units.latest_of(unit)
    rounds[i] = 0
    if decision then
      local round, _, is_cancelled = units.standing(decision)
      if not is_cancelled then rounds[i] = round end
    end
  end
  return rounds
end

-- The numbered values of contexts, as fields and values.
function read.values()
  return key.values and require('checkpoints').all_of(key.values) or {}
end

-- The time, the checkpoint where the retained log starts, one for where it ends, the values, and
-- the settings that the experiment was created with; then its arms, if any had a weight.
function read.ends(arms)
  local start = redis.call('LINDEX', key.checkpoints, 0)
  local last = require('checkpoints').latest(tonumber(arms))
  local origin = read.meta('origin')[1] or ''
  if not string.find(origin, '"weight":', 1, true) then origin = string.match(origin, '^[^\n]*') end
  return {now, start, last, read.values(), origin}
end

-- The mark where the retained log starts, entries between two positions, and the values. The
-- entries are one text, with a line for each one's id and a line for its events. After the first
-- entry they stop at about so many bytes.
function read.entries(from, last, bytes)
  local lines, count, room = {}, 0, tonumber(bytes)
  repeat
    local entries = redis.call('XRANGE', key.log, from, last, 'COUNT', 100)
    for _, entry in ipairs(entries) do
      local text = entry[2][2]
      if count > 0 then room = room - #text end
      lines[count + 1], lines[count + 2], count = entry[1], text, count + 2
      if room <= 0 then break end
    end
    from = count > 0 and '(' .. lines[count - 1]
  until #entries < 100 or room <= 0
  return {redis.call('HGET', key.meta, 'log_start'), table.concat(lines, '\n'), read.values()}
end

-- The time, where the log ends, the buckets, and the rounds that split them into periods.
function read.outline()
  local buckets = redis.call('ZRANGE', key.buckets, 1, -1)
  local splits = read.meta('folded_before', 'edits', 'metric_starts', 'reshared_at', 'era_ends')
  return {now, head.rounds, head.events, buckets, splits}
end

-- The scan's next cursor, one page of cells as one text, and the number of merge steps so far.
-- The first page also brings the outline, the counts and extras of so many arms, and these fields
-- of key.meta.
function read.history(cursor, count, arms, ...)
  local page = redis.call('HSCAN', key.cells, cursor, 'COUNT', count)
  local first = cursor == '0' and {
    read.outline(), redis.call('GET', key.counts),
    require('checkpoints').extras(tonumber(arms)), read.meta(...),
  }
  return {page[1], table.concat(page[2], ' '), read.meta('merges')[1], first}
end

return read[ARGV[2]](unpack(ARGV, 3))

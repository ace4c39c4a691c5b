-- Replaces the definition, if it is still the one that the change was made from, and logs it.
--
-- KEYS   the experiment's, then those that the change gives it
-- ARGV   its etag, and how many keys and arms it has; the new etag, settings and arms; the change
--        for the log, and without its model; the entry for the history; its effects, as JSON that
--        `_effects` in store/definitions.py describes
-- reply  empty
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local CHANGES_DRAWN = 100 -- on the dashboard's charts
local key_count, arm_count = tonumber(ARGV[2]), tonumber(ARGV[3])
local etag, settings, arms, change, for_charts, for_history = unpack(ARGV, 4, 9)
local effects = cjson.decode(ARGV[10])
local arm, reshared = effects.added or effects.retired, effects.reshared

local refusal = experiment.open(ARGV[1], key_count)
if refusal then return refusal end
local key, head = experiment.key, experiment.head
if arm and redis.call('STRLEN', key.counts) ~= arm_count * protocol.RECORD_BYTES then
  protocol.damaged('counts')
end

local function stored(field)
  return redis.call('HGET', key.meta, field)
end

local function number(field)
  return protocol.read_number('meta', stored(field) or 0)
end

-- A stored list with one more item at its end, and no more than so many.
local function appended(field, pattern, item, most)
  local items = {}
  for each in string.gmatch(stored(field) or '', pattern) do items[#items + 1] = each end
  items[#items + 1] = item
  return table.concat(items, '', math.max(#items - most + 1, 1))
end

-- The stored edits with these, of which only those to arms that have had traffic matter.
local function edits_after()
  local counts = protocol.read_records(redis.call('GET', key.counts), arm_count)
  local edits = protocol.read_object('meta', stored('edits') or '{}')
  for _, each in ipairs(effects.edited) do
    if counts[4 * each - 2] > 0 then edits[each] = head.rounds end
  end
  return next(edits) and cjson.encode(edits)
end

-- Fields and values that say where the new metrics start, and each arm's pulls until then.
local function metric_starts_after()
  local starts = protocol.read_object('meta', stored('metric_starts') or '{}')
  local counts, pulls = protocol.read_records(redis.call('GET', key.counts), arm_count), {}
  for each = 1, arm_count do pulls[each] = counts[4 * each - 2] end
  local fields = {}
  for _, each in ipairs(effects.new_metrics) do
    starts[each] = head.rounds
    fields[#fields + 1] = format(protocol.UNMEASURED_FIELD, tonumber(each))
    fields[#fields + 1] = cjson.encode(pulls)
  end
  return {'metric_starts', cjson.encode(starts), unpack(fields)}
end

local function set(field, value)
  experiment.set('meta', field, value)
end

local edits = effects.edited and edits_after()
local starts = effects.new_metrics and metric_starts_after()
-- An era with no decision in it needs no end.
local ends_era = effects.reweighed
  and head.rounds > (tonumber(string.match(stored('era_ends') or '', '(%d+) $')) or 0)
if ends_era then
  set('era_ends', appended('era_ends', '%d+ ', format('%d ', head.rounds), protocol.CHANGES_KEPT))
end
-- No bucket spans two sets of arms or of metrics, two payloads, two eras or two such shares.
if arm or edits or starts or ends_era or reshared then set('bucket_end', 0) end
if edits then set('edits', edits) end
if reshared then set('reshared_at', head.rounds) end
if effects.steering then set('steering', effects.steering) end
-- The lowest share explains reports for unknown units. A share of 0 counts only if such reports
-- came, so that the time before a launch does not.
if effects.raised_from and tonumber(effects.raised_from) + number('unknown_units') > 0 then
  local lowest = stored('lowest_share') and number('lowest_share') or 1
  if tonumber(effects.raised_from) < lowest then set('lowest_share', effects.raised_from) end
end

-- No segment's cell spans two eras, two payloads or a new arm. A retired one is no longer compared.
local restarts_cells = key.value_cells and (effects.added or edits)
if restarts_cells or key.value_cells and ends_era then
  local earlier = (stored('cells_since') or '0') .. ' '
  restarts_cells = restarts_cells or select(2, string.gsub(earlier, ' ', '')) >= protocol.MOST_ERAS
  set('cells_since', format('%s%d', restarts_cells and '' or earlier, experiment.now))
  -- Cells go by time, so no later decision may have the time of an earlier one.
  experiment.now = experiment.now + 1
end

-- Unlike the log, these are kept for as long as the buckets are.
local line = format(protocol.CHANGE_ENTRY, experiment.now, for_charts) .. '\n'
local changes = appended('changes', '[^\n]+\n', line, CHANGES_DRAWN)
local entry = format(protocol.CHANGE_ENTRY, experiment.now, change)
local recorded = number('recorded') + 1
local drops_memory = effects.model and require('steer')(effects.model)

experiment.write_even_when_full()
head.events = head.events + 1
redis.call('XADD', key.log, format(protocol.POSITION, head.rounds, head.events), 'e', entry)
experiment.save_head(
  'etag', etag, 'settings', settings, 'arms', arms, 'changes', changes, 'recorded', recorded,
  format(protocol.HISTORY_FIELD, recorded),
  format(protocol.HISTORY_ENTRY, experiment.now, for_history))
redis.call('HDEL', key.meta, format(protocol.HISTORY_FIELD, recorded - protocol.CHANGES_KEPT))
experiment.start_hashes(unpack(KEYS, key_count + 1))
experiment.save_fields()
if drops_memory then redis.call('UNLINK', key.model) end
if arm then
  -- A new arm's record, or the first byte of a known arm's.
  local active = effects.added and '1' or '0'
  local record = arm > arm_count and format(protocol.RECORD, 1, 0, 0, 0) or active
  redis.call('SETRANGE', key.counts, (arm - 1) * protocol.RECORD_BYTES, record)
end
if starts then redis.call('HSET', key.meta, unpack(starts)) end
if restarts_cells then experiment.start_hashes(key.value_cells) end
return {}

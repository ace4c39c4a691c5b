-- Replaces the definition, if it is still the one that the change was made from, and logs it.
--
-- KEYS   the experiment's, then those that the change gives it
-- ARGV   its etag, and how many keys and arms it has; the new etag, settings and arms; the change
--        for the log; the arms whose payloads change; the metrics that are added; what steer.lua
--        takes, or ''; a 1 if it has segments and its uniform share changes, or a 0; the entry for
--        the history; if an arm is added or retired, its number and a 1 or a 0 for whether it is
--        now active
-- reply  empty
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local CHANGES_DRAWN = 100 -- on the dashboard's charts
local key_count, arm_count = tonumber(ARGV[2]), tonumber(ARGV[3])
local etag, settings, arms, change, edited, new_metrics, turn = unpack(ARGV, 4, 10)
local reshared, for_history, arm, active = ARGV[11] == '1', ARGV[12], tonumber(ARGV[13]), ARGV[14]

local context, refusal = experiment.open(ARGV[1], key_count)
if not context then return refusal end
local key, head = context.key, context.head
if arm and redis.call('STRLEN', key.counts) ~= arm_count * protocol.RECORD_BYTES then
  protocol.damaged('counts')
end

-- The stored edits with these, of which only those to arms that have had traffic matter.
local function edits_after()
  local counts = protocol.read_records(redis.call('GET', key.counts), arm_count)
  local edits = protocol.read_object('meta', redis.call('HGET', key.meta, 'edits') or '{}')
  for each in string.gmatch(edited, '%d+') do
    if counts[4 * each - 2] > 0 then edits[each] = head.rounds end
  end
  return next(edits) and cjson.encode(edits)
end

-- Fields and values that say where the new metrics start, and each arm's pulls until then.
local function metric_starts_after()
  local starts = protocol.read_object('meta', redis.call('HGET', key.meta, 'metric_starts') or '{}')
  local counts, pulls = protocol.read_records(redis.call('GET', key.counts), arm_count), {}
  for each = 1, arm_count do pulls[each] = counts[4 * each - 2] end
  local fields = {}
  for each in string.gmatch(new_metrics, '%d+') do
    starts[each] = head.rounds
    fields[#fields + 1] = format(protocol.UNMEASURED_FIELD, tonumber(each))
    fields[#fields + 1] = cjson.encode(pulls)
  end
  return {'metric_starts', cjson.encode(starts), unpack(fields)}
end

-- Unlike the log, these are kept for as long as the buckets are.
local function latest_changes_with(entry)
  local lines = {}
  for line in string.gmatch(redis.call('HGET', key.meta, 'changes') or '', '[^\n]+\n') do
    lines[#lines + 1] = line
  end
  lines[#lines + 1] = entry .. '\n'
  return table.concat(lines, '', math.max(#lines - CHANGES_DRAWN + 1, 1))
end

local entry = format(protocol.CHANGE_ENTRY, context.now, change)
local edits, changes = edited ~= '' and edits_after(), latest_changes_with(entry)
local starts = new_metrics ~= '' and metric_starts_after()
local recorded = protocol.read_number('meta', redis.call('HGET', key.meta, 'recorded') or 0) + 1
local drops_memory = turn ~= '' and require('steer')(context, cjson.decode(turn))

experiment.write_even_when_full()
head.events = head.events + 1
redis.call('XADD', key.log, format(protocol.POSITION, head.rounds, head.events), 'e', entry)
experiment.save_head(context,
  'etag', etag, 'settings', settings, 'arms', arms, 'changes', changes, 'recorded', recorded,
  format(protocol.HISTORY_FIELD, recorded),
  format(protocol.HISTORY_ENTRY, context.now, for_history))
redis.call('HDEL', key.meta, format(protocol.HISTORY_FIELD, recorded - protocol.CHANGES_KEPT))
experiment.start_hashes(unpack(KEYS, key_count + 1))
experiment.save_fields(context)
if drops_memory then redis.call('UNLINK', key.model) end
if arm then
  -- A new arm's record, or the first byte of a known arm's.
  local record = arm > arm_count and format(protocol.RECORD, 1, 0, 0, 0) or active
  redis.call('SETRANGE', key.counts, (arm - 1) * protocol.RECORD_BYTES, record)
end
if edits then redis.call('HSET', key.meta, 'edits', edits) end
if starts then redis.call('HSET', key.meta, unpack(starts)) end
if reshared then redis.call('HSET', key.meta, 'reshared_at', head.rounds) end
-- No bucket spans two sets of arms or of metrics, two payloads, or two such shares.
if arm or edits or starts or reshared then redis.call('HSET', key.meta, 'bucket_end', 0) end
-- Nor does a segment's cell, but for an arm that is retired, and so no longer compared.
if key.value_cells and (active == '1' or edits) then
  experiment.start_hashes(key.value_cells)
  redis.call('HSET', key.meta, 'cells_since', context.now)
end
return {}

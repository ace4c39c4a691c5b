-- What a model keeps beside the ledger, in key.model. Its twin is domain/memory.py.
--
-- It is rows of weighted sums. A row is stored with how many half-lives had `elapsed` when it was
-- written, and is faded to the present as it is read, so time costs nothing for the rows at rest.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local PACES_KEPT, ROWS_AT_ONCE, WORK_PER_NUMBER = 50, 1000, 2

local patterns = {} -- by length

local function text_of(numbers)
  patterns[#numbers] = patterns[#numbers] or '[%.17g' .. string.rep(',%.17g', #numbers - 1) .. ']'
  return format(patterns[#numbers], unpack(numbers))
end

-- Three numbers for each change of half-life: when, to what, and how many had elapsed by then.
local stored = experiment.settings.fades and experiment.get('model', 'paces')
local paces = stored and protocol.read_list('model', stored) or {}

local function elapsed(time)
  for i = #paces - 2, 1, -3 do
    local since, half_life, before = paces[i], paces[i + 1], paces[i + 2]
    if time >= since then return before + (half_life > 0 and (time - since) / half_life or 0) end
  end
  return paces[3] or 0
end

local memory, now, changed = {}, elapsed(experiment.now), {}

-- Of a decision made then.
function memory.weight(time)
  return stored and 2 ^ (elapsed(tonumber(time)) - now) or 1
end

local function read(name, text, blank)
  local row = protocol.read_list('model', text or '[0]')
  local factor = 2 ^ ((table.remove(row) or protocol.damaged('model')) - now)
  for i = factor == 1 and #row + 1 or 1, #blank do row[i] = (row[i] or blank[i]) * factor end
  row.name, experiment.work = name, experiment.work + #blank * WORK_PER_NUMBER
  return row
end

-- As of now. One that was never written is `blank` as at the experiment's creation.
function memory.row(name, blank)
  return read(name, redis.call('HGET', experiment.key.model, name), blank)
end

function memory.rows(names, blank)
  local rows = {}
  for first = 1, #names, ROWS_AT_ONCE do
    local last = math.min(first + ROWS_AT_ONCE - 1, #names)
    local texts = redis.call('HMGET', experiment.key.model, unpack(names, first, last))
    for i = first, last do rows[i] = read(names[i], texts[i - first + 1], blank) end
  end
  return rows
end

-- A set of rows, for the caller to add to.
memory.changed = changed

function memory.set_half_life(half_life)
  if half_life == (paces[#paces - 1] or 0) then return end
  local kept = {unpack(paces, math.max(#paces - 3 * (PACES_KEPT - 1) + 1, 1))}
  kept[#kept + 1], kept[#kept + 2], kept[#kept + 3] = experiment.now, half_life, now
  experiment.set('model', 'paces', text_of(kept))
end

function memory.save()
  for row in pairs(changed) do
    row[#row + 1] = now
    experiment.set('model', row.name, text_of(row))
  end
end

return memory

-- What is remembered for about a minute: each request's answer, the requests that their callers
-- have withdrawn, and how many selections hold a young decision.
local experiment = require('experiment')
local protocol = require('protocol')
local format, match, get, set = string.format, string.match, experiment.get, experiment.set

local function is_recent(time)
  return experiment.now < time + protocol.REQUEST_TTL
end

-- A request's fingerprint, whether its answer covers every item, and the answer. One that another
-- release answered matches no fingerprint: it cannot be read, and must not take effect twice.
local function recall(request)
  local memo = get('requests', request)
  if not memo then return nil end
  local time, fingerprint, is_whole, answer = protocol.read('requests', protocol.READ_MEMO, memo)
  if not is_recent(time) then return nil end
  local own = match(fingerprint, '^' .. protocol.ANSWERS_VERSION .. '(.*)')
  return own or '?', is_whole == '1', own and answer or ''
end

-- Whether a batch of this id has selections here. Mostly its first job shows that, and a mark else.
local function is_batch(id)
  return get('requests', id .. ':0') or get('requests', id .. ':')
end

local function remember(kind, request, fingerprint, is_whole, answer)
  local header = format(protocol.MEMO_HEADER,
    experiment.now, protocol.ANSWERS_VERSION, fingerprint, is_whole and 1 or 0)
  set('requests', request, header .. answer)
  local id = kind == 'select' and match(request, '^([^:]*):[1-9]')
  if id and not is_batch(id) then set('requests', id .. ':', experiment.now) end
end

-- All the jobs of a batch are withdrawn together, under its id.
local function is_withdrawn(request)
  local latest = experiment.head.withdrawn
  local time = latest and is_recent(latest)
    and get('requests', match(request, protocol.READ_REQUEST_ID) .. protocol.WITHDRAWN)
  return time and is_recent(protocol.read_number('requests', time))
end

-- A unit was given its recent decision again, which a caller who withdraws an earlier request must
-- not cancel. Where no request is remembered, none can be withdrawn.
local repeats = {}

local function note_repeat(decision)
  if experiment.has_requests == nil then
    experiment.has_requests = redis.call('HLEN', experiment.key.requests) > 1
  end
  if experiment.has_requests then repeats[#repeats + 1] = decision end
end

-- How many selections were given a recent decision and not withdrawn, by its field. Nil if only its
-- first was. Any repeats must have been counted.
local function holders(field)
  local text = get('requests', field)
  return text and tonumber(match(text, protocol.READ_HOLDERS) or protocol.damaged('requests'))
end

-- Adds the repeats that were noted to their decisions' holders, with one read for them all.
local function count_repeats()
  if #repeats == 0 then return end
  local fields, times, numerals = {}, {}, protocol.numerals
  for i = 1, #repeats do
    local time, round = match(repeats[i], protocol.READ_DECISION_ROUND)
    fields[i], times[i] = protocol.HOLDERS .. (round or protocol.damaged('units')), time
  end
  experiment.prefetch('requests', fields)
  for i = 1, #fields do
    local count = (holders(fields[i]) or 1) + 1
    set('requests', fields[i], times[i] .. ' ' .. numerals[count])
  end
  repeats = {}
end

return {
  is_recent = is_recent, recall = recall, remember = remember, is_batch = is_batch,
  is_withdrawn = is_withdrawn, note_repeat = note_repeat, holders = holders,
  count_repeats = count_repeats,
}

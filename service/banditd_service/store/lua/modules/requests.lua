-- What is remembered for about a minute: each request's answer, the requests that their callers
-- have withdrawn, and how many selections hold a young decision. Each function takes the context of
-- serve.lua.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local requests = {}

local function is_recent(context, time)
  return context.now < time + context.settings.request_ttl
end
requests.is_recent = is_recent

-- A request's fingerprint, whether its answer covers every item, and the answer. One that another
-- release answered matches no fingerprint: it cannot be read, and must not take effect twice.
function requests.recall(context, request)
  local memo = experiment.get(context, 'requests', request)
  if not memo then return nil end
  local time, fingerprint, is_whole, answer = protocol.read('requests', protocol.READ_MEMO, memo)
  if not is_recent(context, time) then return nil end
  local own = string.match(fingerprint, '^' .. protocol.ANSWERS_VERSION .. '(.*)')
  return own or '?', is_whole == '1', own and answer or ''
end

function requests.remember(context, request, fingerprint, is_whole, answer)
  local header = format(protocol.MEMO_HEADER,
    context.now, protocol.ANSWERS_VERSION, fingerprint, is_whole and 1 or 0)
  experiment.set(context, 'requests', request, header .. answer)
end

-- Whether a batch of this id has selections here. Mostly its first job shows that, and a mark else.
function requests.is_batch(context, id)
  return experiment.get(context, 'requests', id .. ':0')
    or experiment.get(context, 'requests', id .. ':')
end

function requests.note_selections(context, request)
  local id = string.match(request, '^(.*):[1-9]')
  if id and not requests.is_batch(context, id) then
    experiment.set(context, 'requests', id .. ':', format('%d', context.now))
  end
end

-- All the jobs of a batch are withdrawn together, so this leaves out a job's position.
local function withdrawal(request)
  return string.match(request, '^[^:]*') .. '!'
end

function requests.is_withdrawn(context, request)
  local latest = context.head.withdrawn
  local time = latest and is_recent(context, latest)
    and experiment.get(context, 'requests', withdrawal(request))
  return time and is_recent(context, protocol.read_number('requests', time))
end

function requests.withdraw(context, request)
  context.head.withdrawn = context.now
  experiment.set(context, 'meta', 'withdrawn', context.now)
  experiment.set(context, 'requests', withdrawal(request), context.now)
end

-- A unit was given its recent decision again, which a caller who withdraws an earlier request must
-- not cancel. Where no request is remembered, none can be withdrawn.
local repeats = {}

function requests.note_repeat(context, decision)
  if context.has_requests == nil then
    context.has_requests = redis.call('HLEN', context.key.requests) > 1
  end
  if context.has_requests then repeats[#repeats + 1] = decision end
end

local function holders_in(text)
  return text and tonumber((select(2, protocol.read('requests', protocol.READ_TIMED, text))))
end

-- Adds the repeats that were noted to their decisions' holders, with one read for them all.
function requests.count_repeats(context)
  if #repeats == 0 then return end
  local fields, times = {}, {}
  for i, decision in ipairs(repeats) do
    local time, round = protocol.read('units', protocol.READ_DECISION_ROUND, decision)
    fields[i], times[i] = protocol.HOLDERS .. round, time
  end
  experiment.prefetch(context, 'requests', fields)
  for i, field in ipairs(fields) do
    local holders = holders_in(experiment.get(context, 'requests', field)) or 1
    experiment.set(context, 'requests', field, times[i] .. ' ' .. protocol.numerals[holders + 1])
  end
  repeats = {}
end

-- How many selections were given a recent decision and not withdrawn. Nil if only its first was.
function requests.holders(context, round)
  requests.count_repeats(context)
  return holders_in(experiment.get(context, 'requests', protocol.HOLDERS .. format('%d', round)))
end

-- Takes one from them, and says whether it was the last.
function requests.let_go(context, round, time)
  local holders = requests.holders(context, round)
  if holders then
    experiment.set(context, 'requests',
      protocol.HOLDERS .. format('%d', round), format(protocol.TIMED, time, holders - 1))
  end
  return (holders or 1) == 1
end

-- For a call that only selected and counted nothing, so that units keep their arms while Redis is
-- full. Its answers are then not remembered, which is harmless, but its holders are.
function requests.save_what_fits(context)
  if pcall(experiment.save_fields, context) then return end
  local holders = {}
  for field, value in pairs(context.unsaved.requests) do
    if string.find(value, protocol.READ_TIMED) then holders[field] = value end
  end
  context.unsaved = {requests = next(holders) and holders}
  experiment.write_even_when_full()
  experiment.save_fields(context)
end

return requests

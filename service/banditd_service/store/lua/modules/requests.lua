-- What is remembered for about a minute: each request's answer, the requests that their callers
-- have withdrawn, and how many selections hold a young decision. Each function takes the context of
-- serve.lua.
local experiment = require('experiment')
local protocol = require('protocol')
local server = require('server')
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

-- How many selections were given a recent decision and not withdrawn, after a change by so many.
function requests.holders(context, round, time, change)
  local field = format(protocol.HOLDERS_FIELD, round)
  local text = experiment.get(context, 'requests', field)
  local _, holders = protocol.read('requests', protocol.READ_TIMED, text or '0 1')
  holders = holders + change
  if change > 0 or text then
    experiment.set(context, 'requests', field, format(protocol.TIMED, time, holders))
  end
  return holders
end

function requests.was_repeated(context, round)
  return experiment.get(context, 'requests', format(protocol.HOLDERS_FIELD, round))
end

-- A unit was given its recent decision again, which a caller who withdraws an earlier request must
-- not cancel. Where no request is remembered, none can be withdrawn.
function requests.note_repeat(context, round, time)
  if context.has_requests == nil then
    context.has_requests = redis.call('HLEN', context.key.requests) > 1
  end
  if context.has_requests then requests.holders(context, round, time, 1) end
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
  server.write_even_when_full()
  experiment.save_fields(context)
end

return requests

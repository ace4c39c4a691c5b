-- Runs jobs of selections, rewards and cancels, in order, as one atomic step.
--
-- KEYS   the experiment's
-- ARGV   its etag, its settings as JSON, a nonce, a seed, and then four for each job: 'select',
--        'reward' or 'cancel', the field under which its answer is remembered (or ''), a
--        fingerprint of the request, and its items with spaces between them
-- reply  an answer for each job that was reached. The last may be cut short, once the call has
--        done its share of work
--
-- Nothing is written until every answer is known, and the first write is one that a full or
-- read-only Redis refuses, so a call takes effect whole or not at all.
local experiment = require('experiment')
local protocol = require('protocol')
local format = string.format

local FIRST_JOB = 5
local WORK_PER_ITEM, WORK_PER_CALL = 20, 30000 -- 1 is UCB1 scoring one arm

local context, refusal = experiment.open(ARGV[1])
if not context then return refusal end
-- The serving modules also find these in the context.
context.settings = cjson.decode(ARGV[2])
context.stamp = format(protocol.STAMP, context.now, ARGV[3])
context.work = 0
context.ledger = require('ledger').open(context)
local model = require('model').load(context)
if context.settings.attributes then model = require('breakdown')(model, context) end
math.randomseed(tonumber(ARGV[4]))

-- A job's module is opened when it is first needed.
local opened = {}

local function server_of(kind)
  opened[kind] = opened[kind]
    or kind == 'select' and require('selections').open(context, model, require('policy'))
    or kind == 'reward' and require('rewards')(context, model)
    or require('cancels')(context, model)
  return opened[kind]
end

-- The answer to a job, whether it covers every item, and whether any item was valid.
local function run(kind, items)
  local serve_item, tokens, count, any_valid = server_of(kind), {protocol.RECEIPTS}, 1, false
  if kind == 'select' then
    tokens[1] =
      format(protocol.DECISIONS_HEADER, context.stamp, context.head.rounds, context.settings.odds)
  end
  for item in string.gmatch(items, '[^ ]+') do
    count = count + 1
    if item == protocol.REFUSED then
      tokens[count] = item
    elseif context.work >= WORK_PER_CALL then
      return table.concat(tokens, ' '), false, any_valid
    else
      context.work, any_valid = context.work + WORK_PER_ITEM, true
      tokens[count] = serve_item(item)
    end
  end
  return table.concat(tokens, ' '), true, any_valid
end

-- As `run`, but a request that comes again gets its first answer.
local function run_once(kind, request, fingerprint, items)
  if request == '' then return run(kind, items) end
  local requests = require('requests')
  local first_fingerprint, was_whole, first_answer = requests.recall(context, request)
  if first_fingerprint == fingerprint then return first_answer, was_whole end
  if first_fingerprint then return protocol.REUSED, false end
  context.has_requests = true
  local answer, is_whole, any_valid = run(kind, items)
  if any_valid then requests.remember(context, request, fingerprint, is_whole, answer) end
  if kind == 'select' and any_valid then
    requests.note_selections(context, request)
    if requests.is_withdrawn(context, request) then server_of('cancel')(request, answer) end
  end
  return answer, is_whole
end

local answers = {}
for job = FIRST_JOB, #ARGV, 4 do
  local answer, is_whole = run_once(ARGV[job], ARGV[job + 1], ARGV[job + 2], ARGV[job + 3])
  answers[#answers + 1] = answer
  if not is_whole or context.work >= WORK_PER_CALL then break end
end

local has_counted = context.ledger.save()
model.save()
if has_counted or opened.reward or opened.cancel then
  experiment.save_fields(context)
elseif context.unsaved.requests then
  require('requests').save_what_fits(context)
end
-- A demoted primary may lack a decision only because it lags, so it must fail rather than say so.
if context.found_lost then require('server').write_even_when_full() end
return answers

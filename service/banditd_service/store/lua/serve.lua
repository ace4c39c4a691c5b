-- Runs jobs of selections, rewards, cancels and links, in order, as one atomic step.
--
-- KEYS   the experiment's
-- ARGV   its etag, its settings as JSON, a nonce, a seed, and the jobs as JSON. A job is a list:
--        'select', 'reward', 'cancel' or 'link', the field under which its answer is remembered
--        (or ''), a fingerprint of the request, and then its items
-- reply  an answer for each job that was reached. The last may be cut short, once the call has
--        done its share of work
--
-- Nothing is written until every answer is known, and the first write is one that a full or
-- read-only Redis refuses, so a call takes effect whole or not at all.
--
-- Most selections are of units that have a decision. They need no ledger, model or policy, so each
-- of those is opened only when an item does.
local experiment = require('experiment')
local protocol = require('protocol')
local requests = require('requests')
local format = string.format

local FIRST_ITEM = 4
local WORK_PER_ITEM, WORK_PER_CALL = 20, 30000 -- 1 is UCB1 scoring one arm

local context, refusal = experiment.open(ARGV[1])
if not context then return refusal end
-- The serving modules also find these in the context; `ledger` once it is open; and for a job of
-- selections, a name for its `request` and how many `lots` it has drawn for the traffic share.
context.settings = cjson.decode(ARGV[2])
context.stamp = format(protocol.STAMP, context.now, ARGV[3])
context.work = 0

local jobs, units, memos = cjson.decode(ARGV[5]), {}, {}
for unit in string.gmatch(ARGV[5], protocol.READ_UNITS) do units[#units + 1] = unit end
for _, job in ipairs(jobs) do memos[#memos + 1] = job[2] ~= '' and job[2] or nil end
experiment.prefetch(context, 'units', units)
experiment.prefetch(context, 'requests', memos)

local model, servers = nil, {}

local function open_model()
  if model then return model end
  math.randomseed(tonumber(ARGV[4]))
  model = require('model')(context)
  if context.settings.attributes then model = require('breakdown')(model, context) end
  return model
end

-- A function from an item to its answer's token.
local function server_of(kind)
  servers[kind] = servers[kind]
    or kind == 'select' and require('selections')(context, open_model)
    or kind == 'reward' and require('rewards')(context, open_model())
    or kind == 'link' and require('links')(context)
    or require('cancels')(context, open_model())
  return servers[kind]
end

-- The answer to a job, whether it covers every item, and whether it must be remembered. It need not
-- be if it only gave units their old decisions, or none: to do that again has no effect either.
local function run(job, place)
  local serve_item, tokens, matters = server_of(job[1]), {protocol.RECEIPTS}, false
  if job[1] == 'select' then
    if context.settings.traffic_share then
      context.request, context.lots = job[2] ~= '' and job[2] or ARGV[4] .. ':' .. place, 0
    end
    tokens[1] =
      format(protocol.DECISIONS_HEADER, context.stamp, context.head.rounds, context.settings.odds)
  end
  for i = FIRST_ITEM, #job do
    local token, changes_nothing = job[i], true
    if token ~= protocol.REFUSED then
      if context.work >= WORK_PER_CALL then return table.concat(tokens, ' '), false, true end
      context.work = context.work + WORK_PER_ITEM
      token, changes_nothing = serve_item(token)
    end
    tokens[i - FIRST_ITEM + 2], matters = token, matters or not changes_nothing
  end
  return table.concat(tokens, ' '), true, matters
end

-- As `run`, but a request that comes again gets its first answer.
local function run_once(job, place)
  local kind, request, fingerprint = job[1], job[2], job[3]
  if request == '' then return run(job, place) end
  local first_fingerprint, was_whole, first_answer = requests.recall(context, request)
  if first_fingerprint == fingerprint then return first_answer, was_whole end
  if first_fingerprint then return protocol.REUSED, false end
  context.has_requests = true
  local answer, is_whole, matters = run(job, place)
  if not matters then return answer, is_whole end
  requests.remember(context, kind, request, fingerprint, is_whole, answer)
  if kind == 'select' and requests.is_withdrawn(context, request) then
    server_of('cancel')(request, answer)
  end
  return answer, is_whole
end

local answers = {}
for i, job in ipairs(jobs) do
  local answer, is_whole = run_once(job, i)
  answers[i] = answer
  if not is_whole or context.work >= WORK_PER_CALL then break end
end

requests.count_repeats(context)
local has_counted = model and context.ledger.save()
if model then model.save() end
if has_counted or servers.reward or servers.cancel or servers.link then
  experiment.save_fields(context)
elseif next(context.unsaved) and not pcall(experiment.save_fields, context) then
  -- Redis is full, but units must keep their arms. This call only selected and counted nothing, so
  -- it is harmless to forget its answers. Its holders are saved all the same.
  for field, value in pairs(context.unsaved.requests or {}) do
    if not string.find(value, protocol.READ_HOLDERS) then context.unsaved.requests[field] = nil end
  end
  context.unsaved = {requests = context.unsaved.requests}
  experiment.write_even_when_full()
  experiment.save_fields(context)
end
-- A demoted primary may lack a decision only because it lags, so it must fail rather than say so.
if context.found_lost then experiment.write_even_when_full() end
return answers

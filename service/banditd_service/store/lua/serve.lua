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

local refusal = experiment.open(ARGV[1])
if refusal then return refusal end
-- Besides these, `experiment` gets the `model` once it is open, `has_requests` if any request is
-- remembered, and `found_lost` if a decision was lost. For the traffic share, a job of selections
-- gives it a name for its `request`, and counts the `lots` that it has drawn.
local settings, stamp = cjson.decode(ARGV[2]), format(protocol.STAMP, experiment.now, ARGV[3])
experiment.settings, experiment.stamp, experiment.seed = settings, stamp, tonumber(ARGV[4])

local jobs, units, memos = cjson.decode(ARGV[5]), {}, {}
for unit in string.gmatch(ARGV[5], protocol.READ_UNITS) do units[#units + 1] = unit end
for _, job in ipairs(jobs) do memos[#memos + 1] = job[2] ~= '' and job[2] or nil end
experiment.prefetch('units', units)
experiment.prefetch('requests', memos)

local only_selects = true

-- A function from an item to its answer's token.
local function server_of(kind)
  if kind == 'select' then return require('selections') end
  only_selects = false
  return kind == 'reward' and require('rewards') or kind == 'link' and require('links')
    or require('cancels')
end

-- The answer to a job, whether it covers every item, and whether it must be remembered. It need not
-- be if it only gave units their old decisions, or none: to do that again has no effect either.
local function run(job, place)
  local serve_item, tokens, matters = server_of(job[1]), {protocol.RECEIPTS}, false
  if job[1] == 'select' then
    if settings.traffic_share then
      experiment.request, experiment.lots = job[2] ~= '' and job[2] or ARGV[4] .. ':' .. place, 0
    end
    tokens[1] = format(protocol.DECISIONS_HEADER, stamp, experiment.head.rounds, settings.odds)
  end
  for i = FIRST_ITEM, #job do
    local token, changes_nothing = job[i], true
    if token ~= protocol.REFUSED then
      if experiment.work >= WORK_PER_CALL then return table.concat(tokens, ' '), false, true end
      experiment.work = experiment.work + WORK_PER_ITEM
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
  local first_fingerprint, was_whole, first_answer = requests.recall(request)
  if first_fingerprint == fingerprint then return first_answer, was_whole end
  if first_fingerprint then return protocol.REUSED, false end
  experiment.has_requests = true
  local answer, is_whole, matters = run(job, place)
  if not matters then return answer, is_whole end
  requests.remember(kind, request, fingerprint, is_whole, answer)
  if kind == 'select' and requests.is_withdrawn(request) then
    server_of('cancel')(request, answer)
  end
  return answer, is_whole
end

local answers = {}
for i, job in ipairs(jobs) do
  local answer, is_whole = run_once(job, i)
  answers[i] = answer
  if not is_whole or experiment.work >= WORK_PER_CALL then break end
end

requests.count_repeats()
local model, unsaved = experiment.model, experiment.unsaved
local has_counted = model and require('ledger').save()
if model then model.save() end
if has_counted or not only_selects then
  experiment.save_fields()
elseif next(unsaved) and not pcall(experiment.save_fields) then
  -- Redis is full, but units must keep their arms. This call only selected and counted nothing, so
  -- it is harmless to forget its answers. Its holders are saved all the same.
  for part, fields in pairs(unsaved) do
    for field, value in pairs(fields) do
      if part ~= 'requests' or not string.find(value, protocol.READ_HOLDERS) then
        fields[field] = nil
      end
    end
  end
  experiment.write_even_when_full()
  experiment.save_fields()
end
-- A demoted primary may lack a decision only because it lags, so it must fail rather than say so.
if experiment.found_lost then experiment.write_even_when_full() end
return answers

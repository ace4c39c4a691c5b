-- Serves cancels: a pull is taken back if it is still there, is in its window, and has no report.
local decisions = require('decisions')
local experiment = require('experiment')
local extras = require('extras')
local ledger = require('ledger')
local model = require('model')
local protocol = require('protocol')
local requests = require('requests')
local units = require('units')
local format, match = string.format, string.match

local WORK_PER_CANCEL, WORK_PER_SEARCH = 60, 200
local reports = experiment.key.reports and require('reports')

-- `is_free` says, from its round and time, whether nobody else holds the decision.
local function cancel(decision, is_stored, is_free)
  experiment.work = experiment.work + WORK_PER_CANCEL
  local stamp, time, _, round_text, arm, kind, values =
    protocol.read('requests', protocol.READ_DECISION, decision)
  arm, time = tonumber(arm), tonumber(time)
  local round = tonumber(round_text)
  local bucket, is_lost = decisions.locate(stamp, time, round_text, arm, is_stored)
  if is_lost then return decisions.lost() end
  if decisions.cancelled(round) then return protocol.CANCELLED end
  local has_report = decisions.rewarded(round) or reports and reports.has_any(round)
  if not bucket or has_report or not is_free(round, time) then return protocol.KEPT end

  decisions.cancelled(round, true)
  kind = tonumber(kind)
  local origin = decisions.origin(format('%d', time), values)
  ledger.cancel(bucket, arm, kind, format('%d,%d%s', round, arm, origin))
  local totals = extras.read(arm, 2)
  totals[1] = totals[1] + 1
  extras.write(arm, totals)
  if reports then reports.on_cancel(round, arm) end
  model.on_cancel(arm, time, values, kind)
  return protocol.CANCELLED
end

local function always() return true end

local function never() return false end

local function holders_of(round)
  local field = protocol.HOLDERS .. format('%d', round)
  requests.count_repeats()
  return requests.holders(field), field
end

local function was_given_once(round, time)
  return requests.is_recent(time) and not holders_of(round)
end

-- Also takes one from its holders.
local function was_last_holder(round, time)
  if not requests.is_recent(time) then return false end
  local holders, field = holders_of(round)
  if not holders then return true end
  experiment.set('requests', field, format(protocol.TIMED, time, holders - 1))
  return holders == 1
end

-- Adds the decisions in an answer to selections to a list.
local function add_decisions(list, answer)
  local stamp, round, tokens = match(answer, protocol.READ_DECISIONS_HEADER)
  for token in string.gmatch(tokens or '', '%S+') do
    local letter, arm, group, values = match(token, protocol.READ_PULL)
    if letter then
      local kind = (string.find('buTU', letter) and 1 or 0) + 2 * (tonumber(group) or 0)
      round = round + 1
      list[#list + 1] = format(protocol.DECISION, stamp, round, tonumber(arm), kind, values)
    elseif string.sub(token, 1, 1) == protocol.STICKY then
      list[#list + 1] = string.sub(token, 2)
    end
  end
  return list
end

-- The decisions that a request got, and whether it had more. A batch's answers are under the
-- positions of its jobs, which only a search can find.
local function decisions_for(request)
  local _, _, answer = requests.recall(request)
  if answer then return add_decisions({}, answer) end
  if not requests.is_batch(request) then return {} end
  experiment.work = experiment.work + WORK_PER_SEARCH
  local jobs, list = {}, {}
  for i = 1, protocol.PIECE do jobs[i] = request .. ':' .. protocol.numerals[i - 1] end
  experiment.prefetch('requests', jobs)
  for _, job in ipairs(jobs) do
    local _, _, its_answer = requests.recall(job)
    if its_answer then add_decisions(list, its_answer) end
  end
  return list, requests.recall(request .. ':' .. protocol.PIECE)
end

-- A request lets go of its decisions only once, however often it is withdrawn. A unit may be in
-- it twice, so what became of each is known only after all are let go.
local function withdraw(request, held, is_first)
  experiment.head.withdrawn = experiment.now
  experiment.set('meta', 'withdrawn', experiment.now)
  experiment.set('requests',
    match(request, protocol.READ_REQUEST_ID) .. protocol.WITHDRAWN, experiment.now)
  if is_first then
    for _, decision in ipairs(held) do cancel(decision, true, was_last_holder) end
  end
  for _, decision in ipairs(held) do
    if cancel(decision, true, never) ~= protocol.CANCELLED then return protocol.KEPT end
  end
  return #held > 0 and protocol.CANCELLED or protocol.KEPT
end

-- From an item to its answer's token. Given an `answer`, the item is a request that was withdrawn
-- before it came, and has just got that answer.
return function(item, answer)
  if answer then return withdraw(item, add_decisions({}, answer), true) end
  local sign, target, only_once = match(item, protocol.READ_CANCEL_ITEM)
  if sign == protocol.ARM then return protocol.KEPT end
  if sign == protocol.REQUEST then
    local held, has_more = decisions_for(target)
    local outcome = withdraw(target, held, not requests.is_withdrawn(target))
    return has_more and protocol.KEPT or outcome
  end
  local is_free = only_once == '' and always or was_given_once
  if sign ~= protocol.UNIT then return cancel(target, false, is_free) end
  local decision = units.latest_of(target)
  return decision and cancel(decision, true, is_free) or protocol.KEPT
end

-- Serves reports: each counts if its decision is still there, is in its window, and has no
-- reward yet but the default. What takes more than bits to remember, or must be cut to the range,
-- is passed to reports.lua.
local decisions = require('decisions')
local experiment = require('experiment')
local ledger = require('ledger')
local model = require('model')
local protocol = require('protocol')
local format, match, tonumber = string.format, string.match, tonumber

local locate, note_reward, origin = decisions.locate, decisions.note_reward, decisions.origin
local reports = experiment.settings.measures and require('reports')
local head, default, count = experiment.head, experiment.settings.default, experiment.count

-- `early` is what the decision was worth after its first hour, if this report comes later.
local function count_reward(token, bucket, arm, kind, time, values, worth, was, early)
  ledger.report(token .. origin(time, values), bucket, arm, kind, worth, was)
  model.on_reward(arm, worth, was, time, values, kind)
  if not early then return end
  kind = kind + protocol.KINDS * protocol.LATE_PART
  ledger.revalue(bucket, arm, kind, worth - early, was and was - early)
end

local function receipt(outcome, arm, measure)
  local start = outcome .. protocol.numerals[arm]
  if measure and measure > 0 then
    return start .. format(protocol.RECEIPT, reports.figures(arm, measure))
  end
  return start .. format(protocol.RECEIPT, ledger.observations[arm], ledger.mean(arm))
end

local function credit(decision, is_stored, text, measure, event)
  local stamp, time, logged, round_text, arm, kind, values =
    match(decision, protocol.READ_DECISION)
  arm = tonumber(arm)
  local round = tonumber(round_text)
  local bucket, is_lost = locate(stamp, time, round_text, arm, is_stored)
  if is_lost then return decisions.lost() end
  if head.cancelled > 0 and decisions.cancelled(round)
      or measure and not reports.is_measured(round, measure) then
    return receipt(protocol.IGNORED, arm, measure)
  end
  if not bucket then
    if measure and measure > 0 then
      count(format(protocol.LATE_FIELD, measure))
    elseif not decisions.rewarded(round)
        or tonumber(text) ~= default and not decisions.has_earned(round) then
      count('late')
    end
    return receipt(protocol.LATE, arm, measure)
  end

  kind = kind == '0' and 0 or tonumber(kind)
  local is_late = experiment.now > time + protocol.FIRST_HOUR
  if measure then
    local of = {
      round = round, time = time, bucket = bucket, arm = arm, kind = kind, is_late = is_late,
    }
    local outcome, workings, worth, was, early = reports.record(of, text, measure, event)
    if workings and measure == 0 then
      count_reward(logged .. workings, bucket, arm, kind, time, values, worth, was, early)
    elseif workings then
      ledger.report(logged .. workings)
    end
    return outcome == protocol.TOO_MANY and outcome or receipt(outcome, arm, measure)
  end

  local reward, was = tonumber(text), nil
  local is_first, earns = note_reward(round, reward)
  if not is_first then
    if not earns then return receipt(protocol.DUPLICATE, arm) end
    was, text = default, format(protocol.WORKINGS, reward, 0, text, format('%.17g', default), '')
    count(format(protocol.REPLACED_FIELD, 0))
  end
  count_reward(logged .. text, bucket, arm, kind, time, values, reward, was, is_late and default)
  return receipt(protocol.RECORDED, arm)
end

-- An experiment's time that is ahead of Redis's runs slowly, and makes any decision look young.
local function is_younger(time, age)
  return time > experiment.now - age and experiment.now < (redis.call('TIME')[1] + 1) * 1000
end

-- From an item to its answer's token.
return function(item)
  local sign, target, text, measure, event = match(item, protocol.READ_REWARD_ITEM)
  measure = measure ~= '' and tonumber(measure)
  if sign == protocol.ARM then
    local arm = tonumber(target)
    if ledger.load_arm(arm) == nil then return decisions.lost() end
    return receipt(protocol.IGNORED, arm, measure)
  end
  local age
  if sign == protocol.AGED or sign == protocol.TRACKED then
    age, target = match(target, protocol.READ_AGED_TARGET)
  elseif sign ~= protocol.UNIT then
    return credit(target, false, text, measure, event)
  end
  local decision, time = require('units').latest_of(target)
  -- A halted experiment gives units no decisions, so their reports say nothing about the ids.
  -- Nor do events, which are tracked for everybody.
  if not (experiment.settings.halted or sign == protocol.TRACKED) then
    count(decision and 'known_units' or 'unknown_units')
  end
  if not decision or age and is_younger(time, tonumber(age)) then return protocol.IGNORED end
  return credit(decision, true, text, measure, event)
end

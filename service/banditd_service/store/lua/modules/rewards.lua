-- Serves reports: each counts if its decision is still there, is in its window, and has none yet.
-- What takes more than a bit to remember, or must be cut to the range, is passed to reports.lua.
local experiment = require('experiment')
local protocol = require('protocol')
local format, match, tonumber = string.format, string.match, tonumber

-- Takes the context of serve.lua. Returns a function from an item to its answer's token.
return function(context, model)
  local ledger, head, window = context.ledger, context.head, context.settings.window
  local decisions = require('decisions')(context)
  local buckets, rewarded, origin = decisions.buckets, decisions.rewarded, decisions.origin
  local reports = context.settings.measures and require('reports')(context, model)

  local function count(field)
    local so_far = protocol.read_number('meta', experiment.get(context, 'meta', field) or 0)
    experiment.set(context, 'meta', field, so_far + 1)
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
    local round, bucket = tonumber(round_text), buckets[stamp]
    arm = tonumber(arm)
    if ledger.load_arm(arm) == nil then return decisions.lost() end
    if not bucket and context.now < time + window then
      bucket = decisions.find_bucket(stamp, round_text, is_stored)
      if not bucket then return decisions.lost() end
    end
    if head.cancelled > 0 and decisions.cancelled(round)
        or measure and not reports.is_measured(round, measure) then
      return receipt(protocol.IGNORED, arm, measure)
    end
    if not bucket then
      if measure and measure > 0 then
        count(format(protocol.LATE_FIELD, measure))
      elseif not rewarded(round) then
        count('late')
      end
      return receipt(protocol.LATE, arm, measure)
    end

    kind = kind == '0' and 0 or tonumber(kind)
    if measure then
      local of =
        {round = round, time = time, bucket = bucket, arm = arm, kind = kind, values = values}
      local outcome = reports.record(of, logged, text, measure, event)
      return outcome == protocol.TOO_MANY and outcome or receipt(outcome, arm, measure)
    end
    if rewarded(round, true) then return receipt(protocol.DUPLICATE, arm) end
    local reward = tonumber(text)
    ledger.report(bucket, arm, kind, logged .. text .. origin(time, values), reward)
    model.on_reward(arm, reward, nil, time, values, kind)
    return receipt(protocol.RECORDED, arm)
  end

  return function(item)
    local sign, target, text, measure, event = match(item, protocol.READ_REWARD_ITEM)
    measure = measure ~= '' and tonumber(measure)
    if sign == protocol.ARM then
      local arm = tonumber(target)
      if ledger.load_arm(arm) == nil then return decisions.lost() end
      return receipt(protocol.IGNORED, arm, measure)
    end
    if sign ~= protocol.UNIT then return credit(target, false, text, measure, event) end
    local decision = require('selections').latest_of(context, target)
    -- A halted experiment gives units no decisions, so their reports say nothing about the ids.
    if not context.settings.halted then count(decision and 'known_units' or 'unknown_units') end
    return decision and credit(decision, true, text, measure, event) or protocol.IGNORED
  end
end

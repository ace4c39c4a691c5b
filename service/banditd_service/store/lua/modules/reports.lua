-- Records the reports that are summed, clipped or of a metric. Measure 0 is the reward.
local decisions_of = require('decisions')
local experiment = require('experiment')
local extras = require('extras')
local protocol = require('protocol')
local format = string.format

local WORK_PER_REPORT, BYTES_PER_WORK = 60, 20

-- Takes the context of serve.lua.
return function(context, model)
  local ledger, settings = context.ledger, context.settings
  local rewarded, origin, starts = decisions_of(context).rewarded, decisions_of(context).origin, nil

  local function held(rule, value)
    return math.min(math.max(value, rule.low), rule.high)
  end

  -- Whether the decision came after its metric was added.
  local function is_measured(round, measure)
    if measure == 0 then return true end
    starts = starts
      or protocol.read_object('meta', experiment.get(context, 'meta', 'metric_starts') or '{}')
    return round > protocol.read_number('meta', starts[protocol.numerals[measure]] or 0)
  end

  -- Each arm's pulls from before a metric was added, and the field that holds them.
  local function unmeasured(measure)
    local field = format(protocol.UNMEASURED_FIELD, measure)
    local text = experiment.get(context, 'meta', field) or '{}'
    context.work = context.work + #text / BYTES_PER_WORK
    return protocol.read_object('meta', text), field
  end

  local function on_cancel(round, arm)
    for measure = 1, #settings.measures - 1 do
      if not is_measured(round, measure) then
        local pulls, field = unmeasured(measure)
        pulls[arm] = protocol.read_number('meta', pulls[arm]) - 1
        experiment.set(context, 'meta', field, cjson.encode(pulls))
      end
    end
  end

  -- An arm's observations and mean for a metric.
  local function figures(arm, measure)
    local rule, totals = settings.measures[measure + 1], extras.read(context, arm, 3 * measure + 2)
    local observations, sum = totals[3 * measure], totals[3 * measure + 1]
    local n = rule.ignore_missing and observations
      or ledger.pulls[arm] - protocol.read_number('meta', unmeasured(measure)[arm] or 0)
    return observations, n > 0 and (sum + (n - observations) * rule.default) / n or rule.default
  end

  -- How many reports a decision has had, the sum for each measure, and their events.
  local function recall(round)
    local text, sums = experiment.get(context, 'reports', round), {}
    if not text then return 0, sums, '' end
    context.work = context.work + #text / BYTES_PER_WORK
    local count, listed, events = protocol.read('reports', protocol.READ_REPORTS, text)
    for measure, sum in string.gmatch(listed, protocol.READ_REPORTS_SUM) do
      sums[tonumber(measure)] = protocol.read_number('reports', sum)
    end
    return tonumber(count), sums, events
  end

  local function remember(decision, count, sums, events)
    local listed = ''
    for measure = 0, #settings.measures - 1 do
      local sum = sums[measure]
      if sum then listed = listed .. format(protocol.REPORTS_SUM, measure, sum) end
    end
    experiment.set(context, 'reports', decision.round,
      format(protocol.REPORTS, tonumber(decision.time), count, listed, events))
  end

  local function add_to_extras(arm, measure, worth, was, is_clipped)
    local totals, at = extras.read(context, arm, 3 * measure + 2), 3 * measure
    if measure > 0 then
      totals[at] = totals[at] + (was and 0 or 1)
      totals[at + 1] = totals[at + 1] + (worth - (was or 0))
    end
    totals[at + 2] = totals[at + 2] + (is_clipped and 1 or 0)
    extras.write(context, arm, totals)
  end

  -- For a decision {round, time, bucket, arm, kind, values} in its window. Returns the outcome.
  local function record(decision, logged, text, measure, event)
    context.work = context.work + WORK_PER_REPORT
    local rule, sent, earlier = settings.measures[measure + 1], tonumber(text), nil
    local total = held(rule, sent)
    local is_clipped = total ~= sent
    if rule.is_sum or measure > 0 then
      local count, sums, events = recall(decision.round)
      local mark = event ~= '' and event .. ',' or ''
      earlier = sums[measure]
      if earlier and (not rule.is_sum or mark ~= '' and string.find(events, mark, 1, true)) then
        return protocol.DUPLICATE
      end
      if count >= settings.most_reports then return protocol.TOO_MANY end
      total = (earlier or 0) + total
      sums[measure] = total
      remember(decision, count + 1, sums, events .. mark)
    end
    if measure == 0 and rewarded(decision.round, true) and not rule.is_sum then
      return protocol.DUPLICATE
    end

    local worth, was = held(rule, total), earlier and held(rule, earlier)
    local token = logged .. format(protocol.WORKINGS,
      worth, measure, text, earlier and format('%.17g', earlier) or '', event)
    if measure == 0 then token = token .. origin(decision.time, decision.values) end
    local arm, kind = decision.arm, decision.kind + protocol.KINDS * measure
    ledger.report(decision.bucket, arm, kind, token, worth, was)
    is_clipped = is_clipped or worth ~= total
    if measure > 0 or is_clipped then add_to_extras(arm, measure, worth, was, is_clipped) end
    if measure == 0 then model.on_reward(arm, worth, was, decision.time, decision.values, kind) end
    return protocol.RECORDED
  end

  return {is_measured = is_measured, on_cancel = on_cancel, figures = figures, record = record}
end

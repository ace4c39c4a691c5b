-- Records the reports that are summed, clipped, of a metric, or of a reward that a metric is taken
-- over. Measure 0 is the reward.
local decisions = require('decisions')
local experiment = require('experiment')
local extras = require('extras')
local ledger = require('ledger')
local protocol = require('protocol')
local format = string.format

local WORK_PER_REPORT, BYTES_PER_WORK = 60, 20
local COUNTS = protocol.LATE_PART + 1 -- where a decision's sums go on with counts; see `recall`
local LONGEST_EVENTS = 13 * 9 * protocol.MOST_REPORTS -- all that one decision can have of its own

local settings, starts = experiment.settings, nil

local function clipped(rule, value)
  return math.min(math.max(value, rule.low), rule.high)
end

-- Whether the decision came after its metric was added.
local function is_measured(round, measure)
  if measure == 0 then return true end
  starts = starts
    or protocol.read_object('meta', experiment.get('meta', 'metric_starts') or '{}')
  return round > protocol.read_number('meta', starts[protocol.numerals[measure]] or 0)
end

-- Each arm's pulls from before a metric was added, and the field that holds them.
local function unmeasured(measure)
  local field = format(protocol.UNMEASURED_FIELD, measure)
  local text = experiment.get('meta', field) or '{}'
  experiment.work = experiment.work + #text / BYTES_PER_WORK
  return protocol.read_object('meta', text), field
end

local function on_cancel(round, arm)
  for measure = 1, #settings.measures - 1 do
    if not is_measured(round, measure) then
      local pulls, field = unmeasured(measure)
      pulls[arm] = protocol.read_number('meta', pulls[arm]) - 1
      experiment.set('meta', field, cjson.encode(pulls))
    end
  end
end

-- An arm's observations and mean for a metric.
local function figures(arm, measure)
  local rule, n, observations, sum = settings.measures[measure + 1]
  if rule.per_reward then
    local field = format(protocol.EARNERS_FIELD, measure, arm)
    n, observations, sum = unpack(extras.read(arm, 3, field))
  else
    observations, sum = unpack(extras.read(arm, 3 * measure + 2), 3 * measure)
    n = rule.ignore_missing and observations
      or ledger.pulls[arm] - protocol.read_number('meta', unmeasured(measure)[arm] or 0)
  end
  return observations, n > 0 and (sum + (n - observations) * rule.default) / n or rule.default
end

-- How many reports a decision has had, the sum for each measure, and their events. Under
-- LATE_PART is what a summed reward was worth after its first hour, once it has had more. A
-- measure that events feed has its own count, under COUNTS + its number, so that a common event
-- cannot use up a rare one's room.
local function recall(round)
  local text, sums = experiment.get('reports', round), {}
  if not text then return 0, sums, '' end
  experiment.work = experiment.work + #text / BYTES_PER_WORK
  local count, listed, events = protocol.read('reports', protocol.READ_REPORTS, text)
  for measure, sum in string.gmatch(listed, protocol.READ_REPORTS_SUM) do
    sums[tonumber(measure)] = protocol.read_number('reports', sum)
  end
  return tonumber(count), sums, events
end

local function remember(decision, count, sums, events)
  local listed = ''
  for measure, sum in pairs(sums) do
    listed = listed .. format(protocol.REPORTS_SUM, measure, sum)
  end
  experiment.set('reports', decision.round,
    format(protocol.REPORTS, tonumber(decision.time), count, listed, events))
end

local function has_any(round)
  return next((select(2, recall(round)))) ~= nil
end

-- A person's reports now go to another decision, where an event that comes again must not count.
local function hand_on_events(from_round, round, time)
  local _, _, earlier = recall(from_round)
  if earlier == '' then return end
  local count, sums, own = recall(round)
  remember({round = round, time = time}, count, sums, string.sub(earlier .. own, -LONGEST_EVENTS))
end

local function add_to_extras(arm, measure, worth, was, is_clipped)
  local totals, at = extras.read(arm, 3 * measure + 2), 3 * measure
  if measure > 0 then
    totals[at] = totals[at] + (was and 0 or 1)
    totals[at + 1] = totals[at + 1] + (worth - (was or 0))
  end
  totals[at + 2] = totals[at + 2] + (is_clipped and 1 or 0)
  extras.write(arm, totals)
end

-- Adds to a metric's cell a decision that has just earned a reward, or a report, or both.
local function add_to_cell(decision, measure, earners, worth, was)
  local bucket, arm = decision.bucket, decision.arm
  local kind = decision.kind + protocol.KINDS * measure
  ledger.add_pulls(bucket, arm, kind, earners)
  if worth then ledger.revalue(bucket, arm, kind, worth, was) end
  if not settings.measures[measure + 1].per_reward then return end
  local field = format(protocol.EARNERS_FIELD, measure, arm)
  local n, observations, sum = unpack(extras.read(arm, 3, field))
  if worth then observations, sum = observations + (was and 0 or 1), sum + worth - (was or 0) end
  extras.write(arm, {n + earners, observations, sum}, field)
end

-- From now on the decision counts towards each `per_reward` metric, with any report so far.
local function on_earning(decision)
  for measure = 1, #settings.measures - 1 do
    local rule = settings.measures[measure + 1]
    if rule.per_reward and is_measured(decision.round, measure) then
      local sum = select(2, recall(decision.round))[measure]
      add_to_cell(decision, measure, 1, sum and clipped(rule, sum))
      experiment.work = experiment.work + WORK_PER_REPORT
    end
  end
end

-- For a decision {round, time, bucket, arm, kind, is_late} in its window. Returns the outcome
-- and, if the report counts: its WORKINGS, what the decision is worth, what it was worth, and
-- for a late report what it was worth after its first hour.
local function record(decision, text, measure, event)
  experiment.work = experiment.work + WORK_PER_REPORT
  local rule, sent = settings.measures[measure + 1], tonumber(text)
  local total, earlier, early = clipped(rule, sent), nil, decision.is_late and rule.default
  local is_clipped = total ~= sent
  if rule.is_sum or measure > 0 then
    local count, sums, events = recall(decision.round)
    local mark = event ~= '' and event .. ',' or ''
    earlier = sums[measure]
    if rule.is_sum and mark ~= '' and string.find(events, mark, 1, true)
        or not rule.is_sum and earlier and (earlier ~= rule.default or total == earlier) then
      return protocol.DUPLICATE
    end
    local so_far = rule.is_tracked and (sums[COUNTS + measure] or 0) or count
    if so_far >= protocol.MOST_REPORTS then
      local adds_nothing = rule.is_tracked and earlier >= rule.high and total >= 0
      return adds_nothing and protocol.DUPLICATE or protocol.TOO_MANY
    end
    if rule.is_tracked then sums[COUNTS + measure] = so_far + 1 else count = count + 1 end
    if rule.is_sum then total = (earlier or 0) + total end
    if early and measure == 0 then
      early = sums[protocol.LATE_PART] or earlier and clipped(rule, earlier) or early
      sums[protocol.LATE_PART] = early
    end
    sums[measure] = total
    remember(decision, count, sums, events .. mark)
  end

  local worth = clipped(rule, total)
  if measure == 0 then
    local is_first, earns = decisions.note_reward(decision.round, worth)
    if not (is_first or rule.is_sum) then
      if not earns then return protocol.DUPLICATE end
      earlier = rule.default
    end
    if earns then on_earning(decision) end
  end
  local was = earlier and clipped(rule, earlier)
  if measure > 0 and (not rule.per_reward or decisions.has_earned(decision.round)) then
    add_to_cell(decision, measure, 0, worth, was)
  end
  if was and not rule.is_sum then
    experiment.count(format(protocol.REPLACED_FIELD, measure))
  end
  is_clipped = is_clipped or worth ~= total
  if measure > 0 or is_clipped then
    add_to_extras(decision.arm, measure, worth, was, is_clipped)
  end
  local workings = format(protocol.WORKINGS,
    worth, measure, text, earlier and format('%.17g', earlier) or '', event)
  return protocol.RECORDED, workings, worth, was, early
end

return {
  is_measured = is_measured, on_cancel = on_cancel, figures = figures, record = record,
  has_any = has_any, hand_on_events = hand_on_events,
}

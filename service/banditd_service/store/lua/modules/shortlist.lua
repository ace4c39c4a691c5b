-- Ranks many arms as ranking.lua would, but scores only those that could matter.
--
-- It is for a policy whose index depends on nothing but n, mean and t, and `rises_with_t`, and for
-- a model that `is_ledger`. Until an arm changes, its index at a later round, the horizon, is then
-- a ceiling on its index until that round. Each choice scores only the contenders: the arms whose
-- ceiling has reached the ranking's bar. Twins, which have the same n and mean, send only as many
-- as can be near ties, earliest first, and one more whenever one of them changes.
local experiment = require('experiment')
local ledger = require('ledger')
local policy = require('policy')
local ranking = require('ranking')
local MOST_TIES, bar_of, wins_tie = ranking.MOST_TIES, ranking.bar_of, ranking.wins_tie

local HORIZON = 256 -- rounds, which is about what one call has time for

-- The distinct ceilings, in rising order; each arm's; the first arm with each; each arm's next
-- twin; and the arms that share a ceiling only by rounding.
local function sort(view, index)
  local eligible, n, mean = view.eligible, view.n, view.mean
  local ceilings, count, ceiling_of, first_with, next_twin, others = {}, 0, {}, {}, {}, {}
  for i = #eligible, 1, -1 do
    local arm = eligible[i]
    local ceiling = index(n[arm], mean[arm])
    local later = first_with[ceiling]
    ceiling_of[arm] = ceiling
    if not later then
      count = count + 1
      ceilings[count], first_with[ceiling] = ceiling, arm
    elseif n[later] == n[arm] and mean[later] == mean[arm] then
      first_with[ceiling], next_twin[arm] = arm, later
    else
      others[#others + 1] = arm
    end
  end
  table.sort(ceilings)
  return ceilings, ceiling_of, first_with, next_twin, others
end

-- Puts the arms in order, best first, which takes one pass if they nearly are. Gives how many to
-- draw among, and the score below which a further arm would have changed nothing.
local function reorder(view, index, arms, scores)
  local n, mean = view.n, view.mean
  local least, last, last_n, last_mean = math.huge, nil, nil, nil -- of the worst so far
  for i = 1, #arms do
    local arm = arms[i]
    local its_n, its_mean = n[arm], mean[arm]
    local is_next_twin = its_n == last_n and its_mean == last_mean and arm > last
    local score = is_next_twin and least or index(its_n, its_mean)
    if is_next_twin or score < least then
      scores[i], least, last, last_n, last_mean = score, score, arm, its_n, its_mean
    else
      local place = i
      while place > 1 do
        local other, its_score = arms[place - 1], scores[place - 1]
        if score < its_score or score == its_score and not wins_tie(n, arm, other) then break end
        arms[place], scores[place], place = other, its_score, place - 1
      end
      arms[place], scores[place] = arm, score
      if place == i then last, last_n, last_mean = arm, its_n, its_mean end
    end
  end
  local bar = view.outstanding and bar_of(view, index, arms[1]) or math.huge
  if bar >= scores[1] then return 1, scores[1] end
  local count = math.min(#arms, MOST_TIES)
  while scores[count] <= bar do count = count - 1 end
  return count, count == MOST_TIES and scores[count] or bar
end

-- Returns a function that ranks this view, as it changes, up to the horizon.
local function shortlisted(view)
  local n, mean, is_active = view.n, view.mean, ledger.load_arm
  local parameters, scores = experiment.settings.parameters, {}
  local at_horizon = policy.index({t = view.t + HORIZON}, parameters)
  local ceilings, ceiling_of, first_with, next_twin, others = sort(view, at_horizon)
  -- Sorting costs more than this, but the call must have time left to use the result.
  experiment.work = experiment.work + #view.eligible
  local contenders, is_contender, has_changed, bar = {}, {}, {}, -math.huge
  -- The ceilings of the arms that have changed since the sorting and are no contenders.
  local resting, highest_resting = {}, -math.huge

  local function admit(arm)
    if is_contender[arm] then return end
    contenders[#contenders + 1], is_contender[arm], resting[arm] = arm, true, nil
  end

  local function admit_twins(ceiling, count)
    local arm = first_with[ceiling]
    while arm and count > 0 do
      admit(arm)
      arm, count = next_twin[arm], count - 1
    end
    first_with[ceiling] = arm
  end

  -- Many at a time, since the contenders must then be ranked again.
  local function admit_highest()
    local wanted = #contenders + MOST_TIES
    while #contenders < wanted and #ceilings > 0 do
      admit_twins(table.remove(ceilings), MOST_TIES)
    end
  end

  local function rest(arm, ceiling)
    resting[arm] = ceiling
    if ceiling > highest_resting then highest_resting = ceiling end
  end

  local function admit_resting()
    highest_resting = -math.huge
    for arm, ceiling in pairs(resting) do
      if ceiling >= bar then admit(arm) else rest(arm, ceiling) end
    end
  end

  function view.on_change(arm)
    if not is_active(arm) then return end
    if not has_changed[arm] then admit_twins(ceiling_of[arm], 1) end
    has_changed[arm] = true
    local ceiling = at_horizon(n[arm], mean[arm])
    if is_contender[arm] then
      if ceiling >= bar or #contenders == 1 then return end
      local place = 1
      while contenders[place] ~= arm do place = place + 1 end
      table.remove(contenders, place) -- the rest stay nearly in order, which is quick to rank
      is_contender[arm] = nil
    end
    rest(arm, ceiling)
  end

  for _, arm in ipairs(others) do admit(arm) end
  admit_highest()

  return function()
    local index = policy.index(view, parameters)
    while true do
      local count
      count, bar = reorder(view, index, contenders, scores)
      experiment.work = experiment.work + #contenders * policy.cost
      local highest = ceilings[#ceilings] or -math.huge
      if highest < bar and highest_resting < bar then return contenders, count end
      if highest >= highest_resting then admit_highest() else admit_resting() end
    end
  end
end

local choices, rank_few, last_t = 0, nil, nil

-- As `ranking.rank`. A call's first choice may be its only one, so it sorts nothing.
return function(view, arms)
  local has_exclusions = arms ~= ledger.active
  choices = choices + 1
  if choices == 1 or has_exclusions then return ranking.rank(view, arms) end
  if not rank_few then rank_few, last_t = shortlisted(view), view.t + HORIZON end
  if view.t > last_t then return ranking.rank(view, arms) end
  return rank_few()
end

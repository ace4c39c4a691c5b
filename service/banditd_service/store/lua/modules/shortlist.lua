-- Ranks many arms as ranking.lua would, but scores only those that could matter.
--
-- It is for a policy whose index depends on nothing but n, mean and t, and `rises_with_t`, and for
-- a model in which an arm changes only when the ledger counts something for it. While an arm is
-- unchanged, its index at a later round, the horizon, is then a ceiling on its index until that
-- round. So each choice scores only the contenders, which are:
--
--   the arms that have changed in this call, and
--   the arms whose ceiling has reached the ranking's bar. Twins, which have the same n and mean,
--   send only as many as can be near ties, earliest first, and one more whenever one changes.
local MOST_TIES = require('ranking').MOST_TIES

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

-- Returns a function that ranks this view, as it changes, up to the horizon.
local function shortlisted(context, policy, rank, view)
  local ledger, changed = context.ledger, context.ledger.changed
  local ceilings, ceiling_of, first_with, next_twin, others =
    sort(view, policy.index({t = view.t + HORIZON}, context.settings.parameters))
  context.work = context.work + #view.eligible -- less than its due, so that there is time to use it
  local contenders, is_contender, changes_seen = {}, {}, 0

  local function admit(arm)
    if not is_contender[arm] and ledger.load_arm(arm) then
      contenders[#contenders + 1], is_contender[arm] = arm, true
    end
  end

  local function admit_twins(ceiling, count)
    local arm = first_with[ceiling]
    while arm and count > 0 do
      admit(arm)
      arm, count = next_twin[arm], count - 1
    end
    if ceiling then first_with[ceiling] = arm end
  end

  -- Many at a time, since the contenders must then be ranked again.
  local function admit_highest()
    local wanted = #contenders + MOST_TIES
    while #contenders < wanted and #ceilings > 0 do
      admit_twins(table.remove(ceilings), MOST_TIES)
    end
  end

  for _, arm in ipairs(others) do admit(arm) end
  admit_highest()

  return function()
    for i = changes_seen + 1, #changed do
      admit(changed[i])
      admit_twins(ceiling_of[changed[i]], 1)
      changes_seen = i
    end
    local ties, count, bar = rank(view, contenders)
    while #ceilings > 0 and ceilings[#ceilings] >= bar do
      admit_highest()
      ties, count, bar = rank(view, contenders)
    end
    return ties, count
  end
end

-- Takes the context of serve.lua, the policy, and the function that ranking.lua opened. Returns one
-- like it. A call's first choice may be its only one, so it sorts nothing.
return function(context, policy, rank)
  local choices, rank_few, last_t = 0, nil, nil

  return function(view, arms)
    local has_exclusions = arms ~= context.ledger.active
    choices = choices + 1
    if choices == 1 or has_exclusions then return rank(view, arms) end
    if not rank_few then
      rank_few, last_t = shortlisted(context, policy, rank, view), view.t + HORIZON
    end
    if view.t > last_t then return rank(view, arms) end
    return rank_few()
  end
end

-- Makes the same choices as a policy would among many arms, but scores only those that could win.
--
-- It is for a policy that has an `index`, which grows with t, and a model in which an arm changes
-- only when the ledger counts something for it. While an arm is unchanged, its index at a later
-- round, the horizon, is then a ceiling on its index until that round. So each choice scores only
-- the contenders, which are:
--
--   the arms that have changed in this call, and
--   the arms whose ceiling has reached the winning index. Twins, which have the same n and mean,
--   send only their first, since it wins their ties. When it changes, the next takes its place.
local HORIZON = 256 -- rounds, which is about what one call has time for

-- The distinct ceilings, in rising order; the first arm with each; each arm's next twin; and the
-- arms that share a ceiling only by rounding.
local function rank(view, ceiling_of)
  local eligible, n, mean = view.eligible, view.n, view.mean
  local ceilings, count, first_with, next_twin, others = {}, 0, {}, {}, {}
  for i = #eligible, 1, -1 do
    local arm = eligible[i]
    local ceiling = ceiling_of(n[arm], mean[arm])
    local later = first_with[ceiling]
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
  return ceilings, first_with, next_twin, others
end

-- Ranks this view's arms. Returns a function from t, up to the horizon, to the policy's choice.
local function ranked(context, policy, view, parameters)
  local ledger, n, mean = context.ledger, view.n, view.mean
  local ceilings, first_with, next_twin, others =
    rank(view, policy.index(view.t + HORIZON, parameters))
  context.work = context.work + #view.eligible -- less than its due, so that there is time to use it
  local contenders, is_contender, changes_seen = {}, {}, 0

  local function admit(arm)
    if arm and not is_contender[arm] and ledger.load_arm(arm) then
      contenders[#contenders + 1], is_contender[arm] = arm, true
    end
  end

  for _, arm in ipairs(others) do admit(arm) end
  admit(first_with[table.remove(ceilings)])

  return function(t)
    for i = changes_seen + 1, #ledger.changed do
      admit(ledger.changed[i])
      admit(next_twin[ledger.changed[i]])
      changes_seen = i
    end
    local index = policy.index(t, parameters)
    local few = {eligible = contenders, n = n, mean = mean, t = t}
    local best = policy.choose(few, parameters)
    while #ceilings > 0 and ceilings[#ceilings] >= index(n[best], mean[best]) do
      local arm = first_with[table.remove(ceilings)]
      admit(arm)
      few.eligible = {best, arm}
      best = policy.choose(few, parameters)
    end
    context.work = context.work + #contenders * policy.cost
    return best
  end
end

-- Takes the context of serve.lua, the policy, and a function that scores all the arms of a view.
-- Returns one that gives the same arm. A call's first choice may be its only one, so it ranks none.
return function(context, policy, score_all)
  local choices, choose, last_t = 0, nil, nil

  return function(view)
    local has_exclusions = view.eligible ~= context.ledger.active
    choices = choices + 1
    if choices == 1 or has_exclusions then return score_all(view) end
    if not choose then
      choose, last_t = ranked(context, policy, view, context.settings.parameters), view.t + HORIZON
    end
    return view.t <= last_t and choose(view.t) or score_all(view)
  end
end

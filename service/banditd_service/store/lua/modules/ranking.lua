-- Ranks arms by a policy's index, and finds the near ties. Its twin is stats/policies/__init__.py.
--
-- Two experiments that always took the best arm would give the same visitors the same sequence of
-- arms, and each would be credited with the other's effect. So while rewards are outstanding the
-- choice is drawn among the near ties: the best arm, and those that would be ahead of it after one
-- more pending pull of it. They are about to have their turn, so only the order changes.
--
-- `policy.index(view, parameters)` gives a function from an arm's n and mean to its score, higher
-- being better. That also gets a bar: if the policy `is_lazy` and the score is below the bar, it
-- may return any number between the two. Told that `side_only` matters, it may also return any
-- number above the bar for a score that is.
local experiment = require('experiment')
local policy = require('policy')

local MOST_TIES, MARGIN, LOWEST = 16, 1e-12, -math.huge

-- An equal score goes to the smaller n, then to the earlier arm.
local function wins_tie(n, arm, other)
  return n[arm] < n[other] or n[arm] == n[other] and arm < other
end

-- Moves the best MOST_TIES of so many arms, and their scores, to the front of the lists, in order.
local function sort_best(arms, scores, count, n)
  for i = 2, count do
    local arm, score, place = arms[i], scores[i], i > MOST_TIES and MOST_TIES + 1 or i
    for before = place - 1, 1, -1 do
      local other = scores[before]
      if score < other or score == other and not wins_tie(n, arm, arms[before]) then break end
      arms[place], scores[place], place = arms[before], other, before
    end
    arms[place], scores[place] = arm, score
  end
end

-- The score that the near ties of this best arm exceed.
local function bar_of(view, index, best)
  local n, mean, worth = view.n[best], view.mean[best], view.pull_worth
  if worth then mean = (n * mean + worth) / (n + 1) end
  return index(n + view.pull_n, mean, LOWEST) + MARGIN
end

local parameters, cost, index_for = experiment.settings.parameters, policy.cost, policy.index
local all_scores, all_ties = experiment.list_by_arm(), experiment.list_by_arm()
local lead = 1 -- the place of the latest best arm, which a lazy policy had better score first

-- Ranks these arms of a view. Gives a list that starts with the arms to draw among, and how many.
local function rank(view, arms)
  local n, mean, scores, ties = view.n, view.mean, all_scores, all_ties
  local index, is_lazy, best, top = index_for(view, parameters), policy.is_lazy, nil, LOWEST
  if is_lazy and arms[lead] then
    best = arms[lead]
    top = index(n[best], mean[best], top)
  end
  for i = 1, #arms do
    local arm = arms[i]
    local score = index(n[arm], mean[arm], top)
    scores[i] = score
    -- This is `wins_tie`, written out since equal scores are common.
    if score >= top and (score > top or n[arm] < n[best] or arm < best and n[arm] == n[best]) then
      best, top, lead = arm, score, i
    end
  end
  experiment.work = experiment.work + #arms * cost
  ties[1] = best
  if not view.outstanding then return ties, 1 end

  local bar, count = bar_of(view, index, best), 0
  if bar >= top then return ties, 1 end
  local side_only = #arms <= MOST_TIES -- so the ties need no sorting
  for i = 1, #arms do
    local score = scores[i]
    if score > bar then
      local arm = arms[i]
      if is_lazy and arm ~= best then score = index(n[arm], mean[arm], bar, side_only) end
      if score > bar then
        count = count + 1
        ties[count], scores[count] = arm, score
      end
    end
  end
  if count <= MOST_TIES then return ties, count end
  sort_best(ties, scores, count, n)
  return ties, MOST_TIES
end

return {rank = rank, bar_of = bar_of, wins_tie = wins_tie, MOST_TIES = MOST_TIES}

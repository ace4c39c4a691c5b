-- Ranks arms by a policy's index, and finds the near ties. Its twin is stats/policies/__init__.py.
--
-- Two experiments that always took the best arm would give the same visitors the same sequence of
-- arms, and each would be credited with the other's effect. So while rewards are outstanding the
-- choice is drawn among the near ties: the best arm, and those that would be ahead of it after one
-- more pending pull of it. They are about to have their turn, so only the order changes.
--
-- `policy.index(view, parameters)` gives a function from an arm's n and mean to its score, higher
-- being better. That also gets a bar: if the policy `is_lazy` and the score is below the bar, it
-- may return any number between the two.
local MOST_TIES, MARGIN = 16, 1e-12

-- An equal score goes to the smaller n, then to the earlier arm.
local function wins_tie(n, arm, other)
  return n[arm] < n[other] or n[arm] == n[other] and arm < other
end

-- Moves the best MOST_TIES of so many arms to the front of their list, in order.
local function sort_best(arms, count, scores, n)
  for i = 2, count do
    local arm, place = arms[i], i > MOST_TIES and MOST_TIES + 1 or i
    local score = scores[arm]
    while place > 1 do
      local other = arms[place - 1]
      if score < scores[other] or score == scores[other] and wins_tie(n, other, arm) then break end
      arms[place], place = other, place - 1
    end
    arms[place] = arm
  end
end

-- Takes the context of serve.lua. Returns a function of a view and those of its arms to rank, in
-- any order. That gives a list that starts with the arms to draw among, how many they are, and the
-- score below which a further arm would have changed nothing.
local function open(context, policy)
  local parameters, cost, is_lazy = context.settings.parameters, policy.cost, policy.is_lazy
  local index_for, scores, ties = policy.index, {}, {}

  return function(view, arms)
    local n, mean, index = view.n, view.mean, index_for(view, parameters)
    local best, top = nil, -math.huge
    for i = 1, #arms do
      local arm = arms[i]
      local score = index(n[arm], mean[arm], top)
      scores[arm] = score
      if score > top or score == top and wins_tie(n, arm, best) then best, top = arm, score end
    end
    context.work = context.work + #arms * cost
    ties[1] = best
    if not view.outstanding then return ties, 1, top end

    local its_n, its_mean, worth = n[best], mean[best], view.pull_worth
    if worth then its_mean = (its_n * its_mean + worth) / (its_n + 1) end
    local bar, count = index(its_n + view.pull_n, its_mean, -math.huge) + MARGIN, 1
    for i = 1, #arms do
      local arm = arms[i]
      if scores[arm] > bar and arm ~= best then
        if is_lazy then scores[arm] = index(n[arm], mean[arm], bar) end
        if scores[arm] > bar then
          count = count + 1
          ties[count] = arm
        end
      end
    end
    if count < MOST_TIES then return ties, count, bar < top and bar or top end
    sort_best(ties, count, scores, n)
    return ties, MOST_TIES, scores[ties[MOST_TIES]]
  end
end

return {open = open, MOST_TIES = MOST_TIES}

-- An upper bound on each arm's mean, shrunk towards the others and scaled by the rewards' noise.
-- It is a heuristic in the family of Bayes-UCB; docs/formulas.md has the formula.
local sqrt, log = math.sqrt, math.log

local START_REWARDS, EXPLORATION = 4, 1.25
local policy = {cost = 4}

function policy.index(view)
  local eligible, n, mean, dispersion = view.eligible, view.n, view.mean, view.dispersion
  local all_n, total = 0, 0
  for i = 1, #eligible do
    local arm = eligible[i]
    all_n, total = all_n + n[arm], total + n[arm] * mean[arm]
  end
  local pooled = (total + 0.5) / (all_n + 1)
  local start = math.max(START_REWARDS * (1 - pooled) / pooled, 1)

  return function(its_n, its_mean)
    local own = its_n / dispersion
    local weight = own + start
    local shrunk = (own * its_mean + start * pooled) / weight
    local room = (1 - shrunk) * EXPLORATION * log(1 + all_n / dispersion / weight) / weight
    return shrunk + sqrt(shrunk * room) + room / 3
  end
end

return policy

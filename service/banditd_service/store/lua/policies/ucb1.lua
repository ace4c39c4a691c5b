-- UCB1 (Auer, Cesa-Bianchi and Fischer 2002): the largest mean + sqrt(alpha ln t / n).
--
-- Like every policy, it is a pure function of a view (see modules/model.lua) with no untried arm,
-- and gives a tie to the smallest n, then to the earliest arm. A policy's `cost` is its time for
-- one arm, relative to this one's; one that draws at random also sets `is_random`.
local sqrt, log = math.sqrt, math.log

local policy = {cost = 1}

function policy.choose(view, parameters)
  local eligible, n, mean = view.eligible, view.n, view.mean
  local exploration = parameters.alpha * log(view.t)
  local best, best_n, best_index = nil, nil, -math.huge
  for i = 1, #eligible do
    local arm = eligible[i]
    local its_n = n[arm]
    local index = mean[arm] + sqrt(exploration / its_n)
    if index > best_index
        or index == best_index and (its_n < best_n or arm < best and its_n == best_n) then
      best, best_n, best_index = arm, its_n, index
    end
  end
  return best
end

-- What `choose` maximises at t, as a function of n and mean. It is for modules/shortlist.lua, which
-- also gives `choose` its arms in any order.
function policy.index(t, parameters)
  local exploration = parameters.alpha * log(t)
  return function(n, mean) return mean + sqrt(exploration / n) end
end

return policy

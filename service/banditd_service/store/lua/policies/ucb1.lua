-- UCB1 (Auer, Cesa-Bianchi and Fischer 2002): the largest mean + sqrt(alpha ln t / n).
--
-- Like every policy, it sees only arms that have been tried, and gives a tie to the arm with the
-- fewest pulls, then to the earliest. `cost` is its time for one arm, relative to this one's.
local policy = {cost = 1}

function policy.choose(active, pulls, means, round, alpha)
  local sqrt, exploration = math.sqrt, alpha * math.log(round)
  local best, best_index = nil, -math.huge
  for i = 1, #active do
    local arm = active[i]
    local index = means[arm] + sqrt(exploration / pulls[arm])
    if index > best_index or (index == best_index and pulls[arm] < pulls[best]) then
      best, best_index = arm, index
    end
  end
  return best
end

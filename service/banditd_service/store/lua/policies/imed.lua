-- IMED (Honda and Takemura 2015): the smallest n kl(mean, best mean) + ln n.
--include shared/kl
local policy = {cost = 3}

function policy.choose(active, pulls, means)
  local top = 1e-12
  for i = 1, #active do
    if means[active[i]] > top then top = means[active[i]] end
  end
  top = math.min(top, 1 - 1e-12)

  local best, best_index = nil, math.huge
  for i = 1, #active do
    local arm = active[i]
    local n = pulls[arm]
    local index = n * kl(means[arm], top) + log(n)
    if index < best_index or (index == best_index and n < pulls[best]) then
      best, best_index = arm, index
    end
  end
  return best
end

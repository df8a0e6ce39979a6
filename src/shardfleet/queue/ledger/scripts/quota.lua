--# spend
-- One process's spending, and whether the run then stays within its caps. The output holds the truth, so this
-- is a copy, which is read again whenever it may be incomplete.
local function entry_of(spender)
  local text = call('HGET', P .. 'spend', spender)
  return text and cjson.decode(text) or {version = 0}
end

if A.stored then
  for spender, spend in pairs(A.stored) do
    if entry_of(spender).version < spend.version then call('HSET', P .. 'spend', spender, cjson.encode(spend)) end
  end
elseif entry_of(A.spender).version < math.max(A.last_version, 1)
    or call('SET', P .. 'spend_read', 1, 'NX', 'PX', A.life_ms) then
  return cjson.encode({must_read = true})
end

local totals, claimed, others_go_on = {}, {}, false
local function add(sums, amounts)
  for name, amount in pairs(amounts) do sums[name] = (sums[name] or 0) + amount end
end
for spender, text in pairs(hash('spend')) do
  if spender ~= A.spender then
    local entry = cjson.decode(text)
    local is_claiming = entry.claim ~= nil and entry.until_ms > now
    others_go_on = others_go_on or is_claiming
    add(totals, entry.amounts)
    add(claimed, is_claiming and entry.claim or entry.amounts)
  end
end
add(claimed, A.claim or A.amounts)
for name, cap in pairs(A.caps or {}) do
  if (claimed[name] or 0) > cap * (1 + 1e-9) then
    return cjson.encode({passed = name, others_go_on = others_go_on})
  end
end
local entry = {version = A.version, amounts = A.amounts, claim = A.claim, until_ms = now + A.life_ms}
call('HSET', P .. 'spend', A.spender, cjson.encode(entry))
call('PEXPIRE', P .. 'spend', KEEP_MS)
add(totals, A.amounts)
if meta.state then set_meta('spend', cjson.encode(totals)) end
return cjson.encode({others_go_on = others_go_on})

--# pace
-- Lets calls begin, as far as every rate allows. Each rate spaces its calls evenly, since servers may hold a
-- minute's limit to each second. It also logs them, so that no period holds too many, whatever their sizes.
local exact_now = time[1] * 1000 + time[2] / 1000
local function exactly(number) return string.format('%.17g', number) end

for _, rate in ipairs(A.rates) do
  rate.times = P .. 'rate:' .. rate.ms .. ':' .. rate.name .. ':times'
  rate.sizes = P .. 'rate:' .. rate.ms .. ':' .. rate.name .. ':sizes'
  rate.period = rate.ms * (1 + A.margin)
  local state = call('HMGET', rate.sizes, 'sum', 'due')
  rate.sum, rate.due = tonumber(state[1]) or 0, tonumber(state[2]) or 0
  for id, amounts in pairs(A.measured) do
    local estimate = tonumber(call('HGET', rate.sizes, id))
    if estimate then
      local size = amounts[rate.name] or 0
      rate.sum = rate.sum + size - estimate
      rate.due = rate.due + (size - estimate) * rate.period / rate.amount
      call('HSET', rate.sizes, id, exactly(size))
    end
  end
  for id, age_ms in pairs(A.sent) do call('ZADD', rate.times, 'XX', exactly(exact_now - age_ms), id) end
  for _, id in ipairs(call('ZRANGEBYSCORE', rate.times, '-inf', exactly(exact_now - rate.period))) do
    rate.sum = rate.sum - (tonumber(call('HGET', rate.sizes, id)) or 0)
    call('HDEL', rate.sizes, id)
    call('ZREM', rate.times, id)
  end
  if call('ZCARD', rate.times) == 0 then rate.sum = 0 end
end

local function wait_for(rate, size)
  local early_by = math.min(rate.ms / 20, 250) -- so that a host which asks late loses nothing
  local wait = rate.due - early_by - exact_now
  local oldest = call('ZRANGE', rate.times, 0, 0, 'WITHSCORES')[2]
  if oldest and rate.sum + size > rate.amount * (1 + 1e-9) then
    wait = math.max(wait, tonumber(oldest) + rate.period - exact_now)
  end
  return wait
end

local granted, wait = 0, 0
for _, wanted in ipairs(A.wanted) do
  for _, rate in ipairs(A.rates) do wait = math.max(wait, wait_for(rate, wanted.amounts[rate.name] or 0)) end
  if wait > 0 then break end
  for _, rate in ipairs(A.rates) do
    local size = wanted.amounts[rate.name] or 0
    rate.sum = rate.sum + size
    rate.due = math.max(rate.due, exact_now) + size * rate.period / rate.amount
    call('ZADD', rate.times, exactly(exact_now), wanted.id)
    call('HSET', rate.sizes, wanted.id, exactly(size))
  end
  granted = granted + 1
end
for _, rate in ipairs(A.rates) do
  call('HSET', rate.sizes, 'sum', exactly(rate.sum), 'due', exactly(rate.due))
  local life = whole(math.max(rate.due - exact_now, 0) + 2 * rate.period)
  call('PEXPIRE', rate.times, life)
  call('PEXPIRE', rate.sizes, life)
end
return cjson.encode({granted = granted, wait_ms = wait})

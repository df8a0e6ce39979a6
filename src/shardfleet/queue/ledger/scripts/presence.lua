-- Consumers: their heartbeats, their seats, and their end.

--# beat
-- A heartbeat states everything that the consumer holds, so it also repairs an emptied or rolled-back ledger.
notice_amnesia()
meta.stale_ms = meta.stale_ms or A.stale_ms
local me = A.consumer
call('ZADD', P .. 'beats', whole(advance_clock() + A.stale_ms), me)
call('HSET', P .. 'beat_times', me, whole(now))
call('HSET', P .. 'consumers', me, A.record)
call('HDEL', P .. 'orders', me)

local listed, revoked, outranked = {}, {}, {}
for _, shard in ipairs(A.in_hand) do listed[shard] = true end
each_lease(me, function(shard, _, token)
  if token <= A.token and not listed[shard] then unlease(shard, me) end
end)
for _, running in ipairs(A.running) do
  local shard, token, generation = running[1], running[2], running[3]
  local lease = call('HGET', P .. 'leases', shard)
  local holder = lease and owner(lease)
  local settled = call('HEXISTS', P .. 'done', shard) + call('HEXISTS', P .. 'failed', shard) > 0
  if settled or tonumber(call('HGET', P .. 'shards', shard) or 0) > generation then
    revoked[#revoked + 1] = shard
  elseif not holder or not alive(holder) or holder == me and select(2, owner(lease)) < token then
    if holder and holder ~= me then lose(shard, holder) end
    call('HSET', P .. 'leases', shard, me .. ' ' .. token)
    call('SADD', P .. 'held:' .. me, shard)
  elseif holder ~= me then
    outranked[#outranked + 1] = shard
  end
end

for shard, offer in pairs(A.waiting) do
  if call('HEXISTS', P .. 'done', shard) == 0 then
    call('HSET', P .. 'offers', shard, offer)
    call('ZADD', P .. 'waiting', 'NX', now, shard)
  end
end
for _, shard in ipairs(A.passed_over) do call('ZADD', P .. 'waiting', 'XX', now, shard) end
for _, slow in ipairs(A.stragglers) do
  local shard, offer, elapsed_ms = slow[1], slow[2], slow[3]
  if call('SISMEMBER', P .. 'held:' .. me, shard) == 1
    and call('SISMEMBER', P .. 'raced', shard) + call('HEXISTS', P .. 'done', shard) == 0 then
    call('HSET', P .. 'offers', shard, offer)
    call('ZADD', P .. 'stragglers', 'NX', whole(now - elapsed_ms), shard)
  end
end

for _, claim in ipairs(A.claims) do call('HSETNX', P .. 'claims', claim, me) end
local quarantine
for _, place in ipairs(A.places) do
  -- A quarantine that was lifted has a refund and no entry; one that Redis forgot has neither.
  if A.quarantine and call('HEXISTS', P .. 'refunds', A.seat) == 0 then
    call('HSETNX', P .. 'quarantine', place, A.quarantine)
  end
  quarantine = call('HGET', P .. 'quarantine', place) or quarantine
end
if A.suspects then call('HSET', P .. 'suspects', A.seat, A.suspects) end

local spent = cjson.decode(call('HGET', P .. 'spent', me) or '{}')
for phase, seconds in pairs(A.spent) do
  local more = seconds - (spent[phase] or 0)
  if more > 0.0005 then stat('phase:' .. phase, more) spent[phase] = seconds end
end
call('HSET', P .. 'spent', me, cjson.encode(spent))
if A.lane then
  call('HSET', P .. 'lanes', me, A.lane)
  if call('ZADD', P .. 'lane_times', whole(now), me) == 1 then
    for _, oldest in ipairs(call('ZRANGE', P .. 'lane_times', 0, -A.most_lanes - 1)) do
      call('HDEL', P .. 'lanes', oldest)
      call('ZREM', P .. 'lane_times', oldest)
    end
  end
end
if A.log then call('HSET', P .. 'logs', 'consumer:' .. me, A.log) end
call('ZADD', P .. 'log_ages', now, 'consumer:' .. me)
if meta.left then drop_meta('left') end
keep_alive()
return cjson.encode({
  state = meta.state, reconcile = needs_reconcile(), revoked = revoked, outranked = outranked,
  quarantine = quarantine,
})

--# claim
-- Takes `count` free names from the first group that has that many. A claim lives as long as its owner.
advance_clock()
for _, group in ipairs(A.groups) do
  local free = {}
  for _, pass in ipairs({'healthy', 'quarantined'}) do
    for _, option in ipairs(group) do
      if #free == A.count then break end
      local shunned = A.prefer_healthy and call('HEXISTS', P .. 'quarantine', option[2]) == 1
      local holder = call('HGET', P .. 'claims', option[1])
      if (pass == 'quarantined') == shunned and (not holder or holder == A.consumer or not alive(holder)) then
        free[#free + 1] = option[1]
      end
    end
  end
  if #free == A.count then
    for _, name in ipairs(free) do call('HSET', P .. 'claims', name, A.consumer) end
    return cjson.encode(free)
  end
end
return '[]'

--# quarantine
-- Tries charged on the seat until now no longer count, and shards that it parked go back to the queue.
if call('HEXISTS', P .. 'quarantine', A.places[1]) == 1 then return 'false' end
for _, place in ipairs(A.places) do call('HSET', P .. 'quarantine', place, A.reason) end
call('HSET', P .. 'refunds', A.seat, whole(now))
call('HDEL', P .. 'suspects', A.seat)
for _, shard in ipairs(A.suspects) do
  if call('HEXISTS', P .. 'failed', shard) == 1 then
    call('SADD', P .. 'refunded', shard)
    set_meta('dirty', now)
  end
end
event('quarantine', A.reason, A.consumer)
return 'true'

--# retire
-- The consumer's process has gone. Shards that it still held were lost with it.
local me = A.consumer
call('ZREM', P .. 'beats', me)
each_lease(me, A.blameless and unlease or lose)
for _, key in ipairs({'consumers', 'beat_times', 'spent', 'orders'}) do call('HDEL', P .. key, me) end
if A.restart then
  stat('restarts')
  event('restart', A.restart, me)
end
age_keys(true)
return 'null'

--# silent
-- For the monitor: consumers past their deadline, with what has been done about each.
notice_amnesia()
local clock = advance_clock()
local silent = {}
for _, consumer in ipairs(stale_at(clock)) do
  local record = call('HGET', P .. 'consumers', consumer)
  silent[#silent + 1] = {
    record = record,
    overdue = (clock - call('ZSCORE', P .. 'beats', consumer)) / 1000,
    order = call('HGET', P .. 'orders', consumer) or nil,
    restarts = call('HGET', P .. 'restarts', cjson.decode(record).slot) or nil,
  }
end
age_keys()
return cjson.encode({
  now = now, silent = silent, consumers = call('ZCARD', P .. 'beats'), state = meta.state,
  output = meta.output, stale_ms = tonumber(meta.stale_ms),
})

--# order
-- Frees a stale consumer's shards and records the monitor's next step, unless it has just come back.
if not call('ZSCORE', P .. 'beats', A.consumer) or alive(A.consumer) then return 'false' end
each_lease(A.consumer, lose)
if call('HGET', P .. 'orders', A.consumer) ~= A.order and A.message then event(A.kind, A.message, A.consumer) end
call('HSET', P .. 'orders', A.consumer, A.order)
if A.restarts then call('HSET', P .. 'restarts', A.slot, A.restarts) end
return 'true'

"""Ten workloads unlike those in `workloads.py`, to check that the rules are not fitted to them."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.func import functional_call
from workloads import Workload, _infer, _train

UNLIKE = {}


def unlike(build):
    UNLIKE[build.__name__] = build
    return build


class _UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("schedule", torch.linspace(1, 0.01, 20_000))
        self.enter = nn.Conv2d(3, 24, 3, padding=1)
        self.down = nn.Sequential(nn.Conv2d(24, 48, 3, 2, 1), nn.GroupNorm(4, 48), nn.SiLU())
        self.up = nn.ConvTranspose2d(48, 24, 2, 2)
        self.leave = nn.Conv2d(48, 3, 1)

    def forward(self, image, noise, time):
        level = self.schedule[time].view(-1, 1, 1, 1)
        skip = self.enter(level * image + (1 - level) * noise)
        return self.leave(torch.cat([skip, self.up(self.down(skip))], 1))


@unlike
def diffusion_rmsprop():
    model = _UNet()
    batch = [torch.randn(6, 3, 20, 20), torch.randn(6, 3, 20, 20), torch.randint(20_000, (6,))]
    opt = optim.RMSprop(model.parameters(), momentum=0.9, centered=True)
    return _train(model, opt, batch, lambda x, e, t: F.mse_loss(model(x, e, t), e))


class _Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("positions", torch.randn(1, 1024, 48))
        self.embed = nn.Embedding(300, 48)
        self.core = nn.Transformer(48, 4, 1, 1, 96, batch_first=True)
        self.out = nn.Linear(48, 300)

    def forward(self, source, target):
        source, target = (self.embed(x) + self.positions[:, : x.shape[1]] for x in (source, target))
        return self.out(self.core(source, target))


@unlike
def seq2seq_amsgrad():
    model = _Translator()
    batch = [torch.randint(300, (5, 17)), torch.randint(300, (5, 13))]
    opt = optim.Adam(model.parameters(), amsgrad=True)
    return _train(model, opt, batch, lambda s, t: F.cross_entropy(model(s, t).transpose(1, 2), t))


@unlike
def gru_cell_unrolled():
    cell, head = nn.GRUCell(40, 90), nn.Linear(90, 40)
    model = nn.ModuleList([cell, head])

    def forward(sequence):
        state, loss = torch.zeros(12, 90), 0
        for now, then in itertools.pairwise(sequence):
            state = cell(now, state)
            loss = loss + F.l1_loss(head(state), then)
        return loss

    return _train(model, optim.Adadelta(model.parameters()), [torch.randn(15, 12, 40)], forward)


@unlike
def distillation():
    teacher = nn.Sequential(nn.Linear(70, 400), nn.Tanh(), nn.Linear(400, 30)).eval()
    student = nn.Sequential(nn.Linear(70, 90), nn.Dropout(), nn.Linear(90, 30))

    def forward(x):
        with torch.no_grad():
            wanted = teacher(x).softmax(1)
        return F.kl_div(student(x).log_softmax(1), wanted, reduction="batchmean")

    loop = _train(student, optim.NAdam(student.parameters()), [torch.randn(100, 70)], forward)
    loop.modules = [teacher, student]
    return loop


class _Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(80, 4)
        self.experts = nn.Parameter(torch.randn(4, 80, 80) / 9)

    def forward(self, x):
        share, choice = self.gate(x).softmax(1).max(1)
        mixed = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows = (choice == index).nonzero()[:, 0]
            mixed = mixed.index_add(0, rows, x[rows] @ expert)
        return mixed * share[:, None]


@unlike
def mixture_of_experts():
    model = nn.Sequential(_Experts(), nn.LayerNorm(80), _Experts())
    batch = [torch.randn(150, 80), torch.randn(150, 80)]
    opt = optim.Adafactor(model.parameters())
    return _train(model, opt, batch, lambda x, y: F.huber_loss(model(x), y))


@unlike
def graph_network():
    layers = nn.ModuleList([nn.Linear(50, 60), nn.Linear(60, 7)])
    batch = [torch.rand(180, 180), torch.randn(180, 50), torch.randint(7, (180,))]

    def forward(adjacency, nodes, labels):
        hidden = layers[0](adjacency @ nodes).relu()
        return F.cross_entropy(adjacency @ layers[1](hidden), labels)

    return _train(layers, optim.Adagrad(layers.parameters()), batch, forward)


@unlike
def spectral_norm_vae():
    norms = nn.utils.parametrizations
    encoder = nn.Sequential(norms.spectral_norm(nn.Linear(200, 120)), nn.ELU(), nn.Linear(120, 40))
    decoder = nn.Sequential(norms.weight_norm(nn.Linear(20, 120)), nn.ELU(), nn.Linear(120, 200))
    model = nn.ModuleList([encoder, decoder])

    def forward(x):
        mean, spread = encoder(x).chunk(2, 1)
        sample = mean + torch.randn_like(mean) * spread.exp()
        return F.binary_cross_entropy_with_logits(decoder(sample), x) + mean.square().mean()

    return _train(model, optim.Adamax(model.parameters()), [torch.rand(48, 200)], forward)


@unlike
def meta_learning():
    model = nn.Sequential(nn.Linear(90, 110), nn.Tanh(), nn.Linear(110, 5))

    def forward(support, query, y):
        weights = dict(model.named_parameters())
        inner = F.mse_loss(model(support), y)
        slopes = torch.autograd.grad(inner, list(weights.values()), create_graph=True)
        adapted = {k: w - 0.1 * g for (k, w), g in zip(weights.items(), slopes, strict=True)}
        return F.mse_loss(functional_call(model, adapted, query), y)

    batch = [torch.randn(30, 90), torch.randn(30, 90), torch.randn(30, 5)]
    return _train(model, optim.RAdam(model.parameters()), batch, forward)


@unlike
def q_learning():
    online = nn.Sequential(nn.Linear(64, 200), nn.ReLU(), nn.Linear(200, 6))
    target = copy.deepcopy(online).requires_grad_(False)
    replay = [torch.randn(2000, 64), torch.randn(2000, 64), torch.randn(2000)]
    opt, held = optim.SGD(online.parameters(), 0.01, momentum=0.9, nesterov=True), list(replay)

    def body(mark):
        rows = torch.randint(2000, (96,))
        state, following, reward = held[3:] = [column[rows] for column in replay]
        with torch.no_grad():
            wanted = reward + 0.99 * target(following).amax(1)
        loss = F.smooth_l1_loss(online(state)[:, 0], wanted)
        mark("after_forward")
        online.zero_grad()
        loss.backward()
        mark("after_backward")
        opt.step()
        with torch.no_grad():
            torch._foreach_lerp_(list(target.parameters()), list(online.parameters()), 0.01)
        mark("after_step")

    return Workload(body, held, [online, target], [opt], steps=2)


@unlike
def vision_transformer_inference():
    import transformers as hf

    sizes = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3}
    model = hf.ViTModel(hf.ViTConfig(**sizes, intermediate_size=160, image_size=48, patch_size=8))
    call = torch.inference_mode()(lambda images: model(images, output_hidden_states=True))
    return _infer(model, [torch.randn(3, 3, 48, 48)], call)

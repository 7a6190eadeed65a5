"""Datasets as research code writes them: they draw, and call PIL, OpenCV, numpy and torch themselves."""

import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter
from torchvision import transforms as T
from torchvision.transforms import functional as F

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Files(torch.utils.data.Dataset):
    """One sample for each file in `folder` under the root."""

    folder = "photos"
    batch_size = 32
    collate_fn = None

    def __init__(self, root):
        self.root = Path(root)
        self.files = sorted(map(str, (self.root / self.folder).iterdir()))

    def __len__(self):
        return len(self.files)

    def beside(self, index, folder, suffix=".png"):
        return str(self.root / folder / (Path(self.files[index]).stem + suffix))


class Aligned(Files):
    """A large street scene and its labels, halved and flipped together."""

    folder, batch_size = "scenes", 4

    def __getitem__(self, index):
        scene = Image.open(self.files[index]).convert("RGB").resize((1024, 512), Image.BICUBIC)
        labels = Image.open(self.beside(index, "scene_labels")).resize((1024, 512), Image.NEAREST)
        if random.random() < 0.5:
            scene, labels = F.hflip(scene), F.hflip(labels)
        return {"image": F.to_tensor(scene) * 2 - 1, "labels": F.to_tensor(labels) * 255}


class Unpaired(Files):
    """A photograph, and another one that is drawn at random."""

    batch_size = 16

    def __getitem__(self, index):
        steps = T.Resize((286, 286), T.InterpolationMode.BICUBIC), T.RandomCrop(256), T.RandomHorizontalFlip()
        transform = T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD)])
        files = self.files[index], random.choice(self.files)
        return [transform(Image.open(file).convert("RGB")) for file in files]


class SuperResolution(Files):
    """Matching patches of two PNGs, in OpenCV and numpy."""

    folder, batch_size = "sharp", 16

    def __getitem__(self, index):
        import cv2

        top, left, patches = random.randrange(88), random.randrange(88), []
        flips = random.random() < 0.5
        for file, scale in (self.beside(index, "small"), 1), (self.files[index], 4):
            image = cv2.imread(file).astype(np.float32) / 255
            patch = image[top * scale : (top + 32) * scale, left * scale : (left + 32) * scale]
            patch = cv2.cvtColor(cv2.flip(patch, 1) if flips else patch, cv2.COLOR_BGR2RGB)
            patches.append(torch.from_numpy(patch.transpose(2, 0, 1)))
        return patches


class Diffusion(Files):
    """A centre crop that is finished in numpy."""

    def __getitem__(self, index):
        image = F.resize(Image.open(self.files[index]).convert("RGB"), 256, T.InterpolationMode.BICUBIC)
        top, left = (image.height - 256) // 2, (image.width - 256) // 2
        array = np.array(image)[top : top + 256, left : left + 256]
        array = array[:, ::-1] if random.random() < 0.5 else array
        return (array.astype(np.float32) / 127.5 - 1).transpose(2, 0, 1)


class Segmentation(Files):
    """A photograph and its mask, at a random scale."""

    batch_size = 8

    def __getitem__(self, index):
        image, mask = Image.open(self.files[index]).convert("RGB"), Image.open(self.beside(index, "masks"))
        side = random.randint(260, 1040)
        image, mask = F.resize(image, side), F.resize(mask, side, T.InterpolationMode.NEAREST)
        margins = [0, 0, *(max(0, 480 - length) for length in image.size)]
        image, mask = F.pad(image, margins), F.pad(mask, margins, 255)
        box = T.RandomCrop.get_params(image, (480, 480))
        image, mask = F.crop(image, *box), F.crop(mask, *box)
        return F.normalize(F.to_tensor(image), MEAN, STD), torch.from_numpy(np.array(mask)).long()


class Detection(Files):
    """Large images of many sizes, with boxes, for a `collate_fn` that pads."""

    batch_size = 4

    def __getitem__(self, index):
        image, boxes = Image.open(self.files[index]).convert("RGB"), torch.full((7, 4), 100.0)
        resized = F.resize(image, random.randrange(480, 801, 32), max_size=1333)
        boxes *= resized.width / image.width
        if random.random() < 0.5:
            resized, boxes[:, ::2] = F.hflip(resized), resized.width - boxes[:, [2, 0]]
        return F.normalize(F.to_tensor(resized), MEAN, STD), boxes

    @staticmethod
    def collate_fn(samples):
        images, boxes = zip(*samples, strict=True)
        height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
        batch = torch.zeros(len(images), 3, height, width)
        for number, image in enumerate(images):
            batch[number, :, : image.shape[1], : image.shape[2]] = image
        return batch, boxes


def _blur(image):
    return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2)))


class TwoViews(Files):
    """Contrastive learning, with a blur of the user's own."""

    def __init__(self, root):
        super().__init__(root)
        colours = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8), T.RandomGrayscale(0.2)
        tail = T.RandomApply([_blur]), T.RandomHorizontalFlip(), T.ToTensor(), T.Normalize(MEAN, STD)
        self.transform = T.Compose([T.RandomResizedCrop(224, (0.2, 1)), *colours, *tail])

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        return torch.stack([self.transform(image), self.transform(image)])


class Clips(Files):
    """Eight neighbouring frames, with one crop for all."""

    batch_size = 8

    def __getitem__(self, index):
        first, top, left = index + random.randrange(4), random.randrange(33), random.randrange(117)
        files = (self.files[(first + step) % len(self.files)] for step in range(8))
        frames = [Image.open(file).convert("RGB").resize((340, 256), Image.BILINEAR) for file in files]
        clip = torch.stack([F.to_tensor(F.crop(frame, top, left, 224, 224)) for frame in frames])
        return F.normalize(clip, MEAN, STD).permute(1, 0, 2, 3)


class Spectrograms(Files):
    """A compressed recording, resampled, as a mel spectrogram with a band masked."""

    folder = "sounds"

    def __getitem__(self, index):
        import librosa

        samples, rate = librosa.load(self.files[index], sr=16_000)
        power = librosa.feature.melspectrogram(y=samples, sr=rate, n_fft=400, hop_length=160, n_mels=64)
        spectrogram, band = torch.from_numpy(np.log(power + 1e-6)), random.randrange(56)
        spectrogram[band : band + 8] = 0
        return spectrogram


class PointClouds(Files):
    """Points from a text file, thinned out and jittered."""

    folder = "clouds"

    def __getitem__(self, index):
        points = np.loadtxt(self.files[index], np.float32, delimiter=",")
        points = points[np.random.choice(len(points), 1024), :3]
        return (points - points.mean(0)) * np.float32(random.uniform(0.8, 1.25))
